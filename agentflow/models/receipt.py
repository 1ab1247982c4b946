from django.db import models
from django.db.models import Exists, OuterRef
from django.utils import timezone

from agentflow.models.base import Primary
from agentflow.models.pending import PendingResponse
from agentflow.models.run import Run


class Receipt(models.Model):
    """That a page's form has been sent, and what its sender was told, so that a repeat is told the same."""

    key = models.CharField(primary_key=True, max_length=64)  # a keyed hash of the address and of all that was posted
    sender = models.TextField()  # the user's primary key
    created_at = models.DateTimeField(default=timezone.now)
    is_done = models.BooleanField(default=False)
    location = models.TextField(default="")  # without its query, which may hold a guest's key or a search
    said = models.TextField(default="")
    about = models.UUIDField(null=True)  # the one run or question that `said` may quote. Null if it may quote any

    objects = Primary["Receipt"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


def forget_what_was_said() -> None:
    """Blanks the confirmations that may quote a run that is erased or gone. A repeat is still told that it was done."""
    run = Run.objects.filter(pk=OuterRef("about"), erased_at=None)
    question = PendingResponse.objects.filter(pk=OuterRef("about"), root__erased_at=None)
    Receipt.objects.exclude(said="").filter(~Exists(run), ~Exists(question)).update(said="")
