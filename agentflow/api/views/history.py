"""Checkpoints, forks and tags."""

from rest_framework.request import Request
from rest_framework.response import Response

from agentflow import access, runs
from agentflow.api import inputs, outputs, paging, values
from agentflow.api.base import Route, View, find
from agentflow.api.views.runs import edited, run_for
from agentflow.graph.registry import find_plan
from agentflow.models import lineage
from agentflow.models.planner import along_indexes


class History(View):
    @Route("runs_checkpoints_list", ("view_run",), outputs.Checkpoint, many=True, query=inputs.Page)
    def get(self, request: Request, id: str) -> Response:
        """The checkpoints that lead to the run's head, oldest first, through fork points."""
        run = run_for(request, id)
        keys = lineage.history_ids(run.pk, run.head_id) if run.head_id else ()
        return paging.page_of_sequence(
            request, outputs.Checkpoint, access.checkpoints(request.user).defer("snapshot"), keys, graph=run.graph
        )


class Checkpoint(View):
    @Route("checkpoints_retrieve", ("view_run",), outputs.CheckpointDetail)
    def get(self, request: Request, id: str) -> Response:
        """A checkpoint, with the whole state after it."""
        checkpoint = find(access.checkpoints(request.user).defer("snapshot"), id)
        return Response(outputs.CheckpointDetail(checkpoint, context={"request": request}).data)


class Fork(View):
    @Route("checkpoints_fork", ("fork_run",), outputs.RunResult, statuses=(201,), body=inputs.Fork, uploads=True)
    def post(self, request: Request, id: str) -> Response:
        """Starts a new run on the same thread from this checkpoint, and returns its top-level run."""
        checkpoint = find(access.checkpoints(request.user).defer("snapshot"), id)
        plan = find_plan(checkpoint.run.graph, checkpoint.run.scope)
        changes = values.typed(request, plan, self.given.get("changes"), present=checkpoint._plain_state)
        return edited(request, runs.fork(checkpoint, changes, by=request.user), 201)


class Tags(View):
    @Route("tags_list", ("view_run",), outputs.Tag, many=True, query=inputs.ThreadFilter)
    def get(self, request: Request) -> Response:
        """The tags that runs left on their threads, newest first."""
        found = access.tags(request.user).filter(**self.filters(graph="graph", thread="thread"))
        with along_indexes():
            return paging.page(request, outputs.Tag, found, newest_first=True)
