"""Runs, and the verbs that act on them."""

from typing import Any

from rest_framework.request import Request
from rest_framework.response import Response

from agentflow import access, models, runs
from agentflow.api import inputs, outputs, paging, starting, values
from agentflow.api.base import Route, View, find, require
from agentflow.api.outputs import RunResult
from agentflow.errors import Conflict
from agentflow.graph.registry import find_plan
from agentflow.models import shortage
from agentflow.models.family import family_of
from agentflow.models.planner import along_indexes

_CHANGE = ("change_run",)


def result(request: Request, run: models.Run, status: int = 200) -> Response:
    """Being allowed to act on a run is no permission to read it."""
    readable = access.may(request.user, "view_run") and access.runs(request.user).filter(pk=run.pk).exists()
    return Response((RunResult if readable else outputs.RunReceipt)(run, context={"request": request}).data, status)


def edited(request: Request, run: models.Run, status: int = 200) -> Response:
    """Warns, as the admin's preview does, of the reviews that barring this user leaves with too few people."""
    response = result(request, run, status)
    if "state" in response.data:  # or else they may not read the run
        response.data["short_of_people"] = shortage.after_editing(run, family_of(run.root))[1]
    return response


def run_for(request: Request, id: str) -> models.Run:
    return find(access.runs(request.user), id)


def _typed(request: Request, run: models.Run, given: dict[str, Any] | None) -> dict[str, Any]:
    plan = find_plan(run.graph, run.scope)
    return values.typed(request, plan, given, present=lambda: run.head._plain_state() if run.head else {})


class Runs(View):
    @Route("runs_list", ("view_run",), outputs.Run, many=True, query=inputs.RunFilter)
    def get(self, request: Request) -> Response:
        """The top-level runs, newest first."""
        filters = self.filters(graph="graph", status="status", thread="thread")
        found = access.runs(request.user).filter(parent=None, **filters).select_related("started_by")
        with along_indexes():
            return paging.page(request, outputs.Run, found, newest_first=True)

    @Route(
        "runs_start",
        ("add_run",),
        RunResult,
        statuses=(201, 200),
        body=inputs.Start,
        uploads=True,
        headers={"Idempotency-Key": "Repeating it for the same graph and user returns the first run."},
    )
    def post(self, request: Request) -> Response:
        """Queues a run: 201 for a new one, 200 for an existing one.

        `replace`, a `priority`, a `lane`, or a thread that someone else's run holds or remembers, also needs
        `agentflow.change_run`.
        """
        run, created = starting.start(request, self.given, request.headers.get("Idempotency-Key"))
        return result(request, run, 201 if created else 200)


class Run(View):
    @Route("runs_retrieve", ("view_run",), outputs.RunDetail)
    def get(self, request: Request, id: str) -> Response:
        """A run, with its state, open questions and children."""
        return Response(outputs.RunDetail(run_for(request, id), context={"request": request}).data)


class Pause(View):
    @Route("runs_pause", _CHANGE, RunResult)
    def post(self, request: Request, id: str) -> Response:
        """Stops the run and its children before their next steps."""
        return result(request, runs.pause(run_for(request, id), by=request.user))


class Resume(View):
    @Route("runs_resume", ("change_run", "fork_run"), RunResult, body=inputs.Resume, uploads=True)
    def post(self, request: Request, id: str) -> Response:
        """Continues a paused run. It needs `agentflow.fork_run` with an update, and `agentflow.change_run` without."""
        update = self.given.get("update")
        if update:
            require(request.user, "fork_run", "Resuming with an update")
        else:
            require(request.user, "change_run", "Resuming")
        run = run_for(request, id)
        if update and len(pauses := run.pending.filter(kind="interrupt")[:2]) == 1:  # or else the verb refuses
            update = _typed(request, pauses[0].run, update)
        elif not update:
            values.Uploads(request).check_used()
        resumed = runs.resume(run, update, by=request.user, step=self.given["step"])
        return edited(request, resumed) if update else result(request, resumed)


class Retry(View):
    @Route("runs_retry", _CHANGE, RunResult, body=inputs.Retry)
    def post(self, request: Request, id: str) -> Response:
        """Goes on from whatever failed."""
        return result(request, runs.retry(run_for(request, id), budget=self.given.get("budget"), by=request.user))


class Cancel(View):
    @Route("runs_cancel", _CHANGE, RunResult, body=inputs.Stop)
    def post(self, request: Request, id: str) -> Response:
        """Ends the whole tree. No step that is running will commit. It stays unfinished while it is undone."""
        return result(request, runs.cancel(run_for(request, id), by=request.user, undo=self.given["undo"]))


class Release(View):
    @Route("runs_release", _CHANGE, RunResult, body=inputs.Stop)
    def post(self, request: Request, id: str) -> Response:
        """Tags a failed or unreleased run, and frees its thread. A failed one is undone first."""
        return result(request, runs.release(run_for(request, id), by=request.user, undo=self.given["undo"]))


class Edit(View):
    @Route("runs_edit", ("fork_run",), RunResult, body=inputs.Edit, uploads=True)
    def post(self, request: Request, id: str) -> Response:
        """Adds a checkpoint that replaces values. Open reviews are asked again."""
        run = run_for(request, id)
        changes = _typed(request, run, self.given.get("changes"))
        goto, keep_key = self.given.get("goto"), self.given["keep_key"]
        return edited(request, runs.edit(run, changes, goto=goto, by=request.user, keep_key=keep_key))


class Erase(View):
    @Route("runs_erase", ("delete_run",), RunResult)
    def post(self, request: Request, id: str) -> Response:
        """Removes every value of an ended run, its children, its forks and the runs that remember it, for good.

        What remains is that they ran, their outcomes, who decided, and who erased them. A repeat changes nothing.
        """

        def admit(reached: list[models.Run]) -> None:
            if access.any_hidden(request.user, models.Run.objects.filter(pk__in=[one.pk for one in reached])):
                raise Conflict("Erasing this run would also erase one that you may not see.")

        return result(request, runs._erase(run_for(request, id), request.user, admit))
