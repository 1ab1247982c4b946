from django.db import models
from django.utils import timezone

from agentflow.models.base import Primary


class Receipt(models.Model):
    """That a page's form has been sent, and what its sender was told, so that a repeat is told the same."""

    key = models.CharField(primary_key=True, max_length=64)  # a keyed hash of the address and of all that was posted
    sender = models.TextField()  # the user's primary key
    created_at = models.DateTimeField(default=timezone.now)
    is_done = models.BooleanField(default=False)
    location = models.TextField(default="")  # "" for the form's own address, which may hold a guest's key
    said = models.TextField(default="")

    objects = Primary["Receipt"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


def forget_what_was_said() -> None:
    """A confirmation, or a search in an address, may quote any run. A repeat is still told that it was done."""
    Receipt.objects.exclude(said="", location="").update(said="", location="")
