"""Something for every page to show, and one person of each kind."""

from datetime import timedelta
from decimal import Decimal
from typing import TypedDict

from django.core.files.base import ContentFile

from agentflow import END, START, File, Graph, Guest, Review, Wait, register, reviews, runs
from agentflow.models.notice import Notice
from tests.support.factories import StaffFactory, UserFactory

SECRET = "Oakline"
GUEST = Guest("ann@supplier.example")
OPERATOR = ["delete_run", "view_run", "add_run", "change_run", "fork_run", "add_message", "change_pendingresponse"]


class Purchase(TypedDict, total=False):
    supplier: str
    amount: Decimal
    quote: File
    signed_copy: File | None


def keep_files_in_memory(settings):
    settings.STORAGES = {**settings.STORAGES, "default": {"BACKEND": "django.core.files.storage.InMemoryStorage"}}


def purchases(**options):
    ask = Review(
        "Buy from {supplier} for ${amount}?",
        description="Check the quote against what was asked for.",
        show=["supplier", "quote"],
        edit=["amount", "signed_copy"],
        deadline=timedelta(days=2),
        **{"assign": "buyers", "bulk": True, "delegate": True, **options},
    )
    graph = Graph("purchase", Purchase, inputs=["supplier", "amount", "quote"])
    graph.add("check", lambda amount: {"signed_copy": None} if amount else 1 / 0)
    graph.add("sign_off", ask)
    graph.add("delivered", Wait())
    graph.edge(START, "check", "sign_off", "delivered", END)
    return register(graph)


def buy(amount=1200, **options):
    quote = File(ContentFile(f"{SECRET}'s prices".encode(), name="quote.pdf"))
    return runs.invoke("purchase", {"supplier": SECRET, "amount": amount, "quote": quote}, **options)


class Office:
    """`people` are users, and `ids` fill the gaps in addresses. Its review was taken from the former assignee."""

    def __init__(self, settings):
        keep_files_in_memory(settings)
        settings.AGENTFLOW = {"BASE_URL": "http://testserver"}
        self.people = {
            "plain": UserFactory(username="pat"),
            "assignee": UserFactory(username="ada", groups=["team"]),
            "former": StaffFactory(username="fred", groups=["buyers"]),
            "viewer": StaffFactory(username="vic", permissions=["view_run"]),
            "operator": StaffFactory(username="olga", permissions=OPERATOR),
        }
        purchases()
        waiting, listening, ended = buy(), buy(thread="listening"), buy()
        self.pending = reviews.reassign(waiting.pending.get(), ["team", GUEST], by=None)
        reviews.answer(listening.pending.get(), by=None)
        runs.cancel(ended)
        fork = runs.advance(runs.fork(ended.checkpoints.order_by("pk").first()))
        reviews.reassign(fork.pending.get(), "team", by=None)
        self.key = reviews.link(self.pending, GUEST).partition("?key=")[2]
        self.ids = {
            "run": waiting.pk,
            "checkpoint": waiting.head_id,
            "review": self.pending.pk,
            "file": self.pending.values["quote"]._id,
            "listening": runs.advance(listening).pk,
            "paused": buy(pause_before=["check"]).pk,
            "failed": buy(0).pk,
            "ended": ended.pk,
            "fork": fork.pk,
            "erasable": runs.cancel(buy()).pk,
            "tag": ended.tags.get().pk,
            "notice": Notice.objects.filter(pending=self.pending).first().pk,
        }
