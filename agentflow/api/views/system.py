"""The registered graphs, and the workers' health."""

from typing import Any

from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from agentflow.api import outputs, paging
from agentflow.api.base import Route, View
from agentflow.errors import _suggest
from agentflow.graph.plan import Plan
from agentflow.graph.registry import GRAPHS
from agentflow.health import health


class Graphs(View):
    @Route("graphs_list", ("view_run",), outputs.Graph, many=True)
    def get(self, request: Request) -> Response:
        """The registered graphs, by name, on one page."""
        return paging.respond(outputs.Graph, [_summary(GRAPHS[name]._plan) for name in sorted(GRAPHS)])


class Graph(View):
    @Route("graphs_retrieve", ("view_run",), outputs.GraphDetail)
    def get(self, request: Request, name: str) -> Response:
        """A graph's structure, in React Flow's shape, and the schema of its input."""
        if name not in GRAPHS:
            raise NotFound(f"No graph named {name!r:.100} is registered. {_suggest(name, GRAPHS)}")
        plan = GRAPHS[name]._plan
        schema = None if plan.inputs is None else outputs.schema_of(plan, tuple(plan.inputs))
        return Response(outputs.GraphDetail({**GRAPHS[name].to_json(), **_summary(plan), "input_schema": schema}).data)


def _summary(plan: Plan) -> dict[str, Any]:
    inputs = None if plan.inputs is None else [name for name in plan.inputs if name in plan.codec.stored]
    return {"name": plan.name, "version": plan.version, "inputs": inputs}


class Health(View):
    @Route("health_retrieve", ("view_run",), outputs.Health, statuses=(200, 503))
    def get(self, request: Request) -> Response:
        """How long the oldest due run has waited. 503 when workers are not taking work, or one is stuck."""
        found = health()
        body = {"ok": found.ok, "overdue": round(found.overdue, 3)}
        if found.ok:
            return Response(body)
        if not found.is_overdue:
            return Response({**body, "code": "worker_stuck", "detail": found.stuck}, 503)
        cause = found.stuck or "Check that qcluster is running."
        detail = f"A run has waited {found.overdue:,.0f} s for a worker. {cause}"
        return Response({**body, "code": "work_not_taken", "detail": detail}, 503)
