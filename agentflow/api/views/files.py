"""The bytes of `File` values."""

from django.http import FileResponse
from rest_framework.request import Request

from agentflow import access
from agentflow.api.base import SIGNED_IN, Route, View, find
from agentflow.api.outputs import Output
from agentflow.api.views.runs import run_for
from agentflow.inbox import downloads


class RunFile(View):
    @Route("runs_file", ("view_run",), Output, downloads=True)
    def get(self, request: Request, id: str, file: str) -> FileResponse:
        """A file from the run's state or history, by the `id` in its value."""
        return downloads.of_run(request.user, run_for(request, id), file)


class QuestionFile(View):
    @Route("pending_file", SIGNED_IN, Output, downloads=True)
    def get(self, request: Request, id: str, file: str) -> FileResponse:
        """A file that the question shows, or that a decision on it brought, by the `id` in its value."""
        return downloads.of_question(find(access.own_responses(request.user), id), file)
