"""The promises about mail, by what the mail server received."""

from agentflow.models import PendingResponse
from agentflow.models.notice import Notice


def mail_goes_at_least_once(trial):
    """To each assignee of a question that stays open, and to nobody else."""
    questions = PendingResponse.objects.filter(key="confirm")
    for pending in questions.exclude(status="withdrawn"):
        for address in trial.traffic.not_mailed(pending):
            yield f"{address} got no mail about question {pending.pk}"
    meant = {(str(pending.pk), user.email) for pending in questions for user in trial.traffic.approvers}
    for question, address in trial.traffic.inbox.read().keys() - meant:
        yield f"{address} got mail about {question}, which was never put to them"
    for notice in Notice.objects.all():
        yield f"mail about question {notice.pending_id} is still unsent ({notice.error!r})"


def a_repeated_mail_has_one_id(trial):
    for (question, address), ids in trial.traffic.inbox.read().items():
        if len(set(ids)) > 1:
            yield f"{address} got mail about {question} under {len(set(ids))} ids"
