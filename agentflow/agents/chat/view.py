"""The view. It loads models and pydantic-ai at its first use, since agents are imported before Django is set up."""

from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.cache import add_never_cache_headers
from django.utils.module_loading import import_string
from django.views import View

from agentflow import Graph, get_graph
from agentflow.agents.chat.asking import Refusal
from agentflow.agents.extra import needs_extra

if TYPE_CHECKING:
    from agentflow.agents.chat.serving import Server

_PROTOCOLS = {"vercel": "agentflow.agents.chat.vercel.Vercel", "ag-ui": "agentflow.agents.chat.ag_ui.AgUi"}


class ChatView(View):
    """Serves an agent to a front end that speaks `protocol`. Each signed-in user has chats of their own."""

    graph: Graph | str | None = None
    protocol = "vercel"

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Any:
        from agentflow.streaming.stream import without_atomic_requests

        graph, protocol = initkwargs.get("graph", cls.graph), initkwargs.get("protocol", cls.protocol)
        if not isinstance(protocol, str) or protocol not in _PROTOCOLS:
            raise ImproperlyConfigured(f'ChatView\'s protocol is "vercel" or "ag-ui", not {protocol!r}.')
        if not isinstance(graph, str):
            _name_of_agent(graph)
        return without_atomic_requests(super().as_view(**initkwargs))

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            response = super().dispatch(request, *args, **kwargs)
        except Refusal as refusal:
            response = HttpResponse(str(refusal), status=refusal.status, content_type="text/plain; charset=utf-8")
        add_never_cache_headers(response)
        return response

    def get(self, request: HttpRequest, id: Any = None, **_others: Any) -> HttpResponseBase:
        """The history, or at `ID/stream` the latest reply."""
        return self._server().get(request.GET.get("id") if id is None else str(id))

    def post(self, request: HttpRequest, **_others: Any) -> HttpResponseBase:
        """Takes a message or approvals, and streams the reply."""
        return self._server().post()

    def _server(self) -> "Server":
        with needs_extra():
            from agentflow.agents.chat.serving import Server

            protocol = import_string(_PROTOCOLS[self.protocol])()
        return Server(self.request, _name_of_agent(self.graph), protocol)


def _name_of_agent(given: Any) -> str:
    graph = get_graph(given) if isinstance(given, str) else given
    if not isinstance(graph, Graph) or "model" not in graph._plan.nodes or "messages" not in graph._plan.codec.keys:
        raise ImproperlyConfigured(f"ChatView's graph must be an Agent, or come from from_pydantic: got {given!r}.")
    if graph._plan.release:
        raise ImproperlyConfigured(f"{graph.name!r} would forget each message of a chat. Give it release=False.")
    return graph.name
