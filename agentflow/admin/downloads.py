"""Downloads from a run's pages."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest
from django.views.decorators.http import require_safe

from agentflow import access
from agentflow.admin.common import find, needs
from agentflow.inbox import downloads


@needs("view_run")
@require_safe
def run_file(request: HttpRequest, pk: UUID, id: str) -> Any:
    return downloads.of_run(request.user, find(access.runs(request.user), pk), id)
