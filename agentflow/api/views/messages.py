"""Messages for the runs that wait for them."""

from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from agentflow import access
from agentflow.api import inputs, outputs
from agentflow.api.base import Route, View
from agentflow.api.errors import invalid
from agentflow.api.values import Uploads
from agentflow.api.views.runs import result
from agentflow.errors import InvalidState, _suggest
from agentflow.graph.registry import GRAPHS, find_plan
from agentflow.models import Run


class Messages(View):
    @Route(
        "messages_send",
        ("add_message",),
        outputs.RunResult,
        body=inputs.Message,
        uploads=True,
        headers={"Idempotency-Key": "Repeating it on the same thread stores nothing, even after the run has ended."},
    )
    def post(self, request: Request) -> Response:
        """Stores a message for the run that holds a thread, and for its forks. It is kept until a `Wait` takes it."""
        graph, thread, value = self.given["graph"], self.given["thread"], self.given.get("value")
        if (top := find_plan(graph)) is None:
            listening = [name for name, known in GRAPHS.items() if known._plan.waits]
            raise invalid({"graph": [f"No graph named {graph!r} is registered. {_suggest(graph, listening)}"]})
        path = top.find_wait(self.given["name"])
        plan, node = top.waits[path]
        options = {"match": self.given.get("match"), "idempotency_key": request.headers.get("Idempotency-Key")}
        try:
            uploads = Uploads(request)
            value = plan.codec.keys[node.action.into].parse(value, uploads=uploads) if node.action.into else value
            uploads.check_used()
            run = access.send_in_scope(request.user, graph, thread, path, value, **options)
        except InvalidState as error:
            raise type(error)(str(error), "value" if error.key == node.action.into else error.key) from None
        except Run.DoesNotExist:
            raise NotFound("This thread has no run that you may see.") from None
        return result(request, run)
