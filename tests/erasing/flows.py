"""A run that carries a marker to every place where a value can go."""

from typing import Annotated, TypedDict

from cryptography.fernet import Fernet
from django.core.files.base import ContentFile

from agentflow import (
    END,
    START,
    Answer,
    Budget,
    File,
    Graph,
    Guest,
    Ref,
    Retry,
    Review,
    Secret,
    Wait,
    append,
    reviews,
    runs,
)
from tests.api.helpers import every_row
from tests.bank.models import Account
from tests.support import kit
from tests.support.factories import AccountFactory, UserFactory

MARK = "zqmark"
GUEST = Guest(f"{MARK}@supplier.example")


class Scanned(TypedDict, total=False):
    scan: File
    log: Annotated[list[str], append]


class Claim(TypedDict, total=False):
    text: str
    account: Ref[Account]
    scan: File
    copy: File | None
    items: list[str]
    item: str
    news: str
    iban: Secret[str]
    answer: Answer
    log: Annotated[list[str], append]


def scan(content=MARK):
    return File(ContentFile(content.encode(), name=f"{content}.pdf"))


def _call_out(text, ctx):
    ctx.emit({"said": text})
    result = ctx.once(f"call {text}", lambda: text)
    if ctx.attempt == 1:
        raise ConnectionError(text)
    ctx.ask(f"sure_{text}", Review("Sure of {text}?", assign="managers"))
    return {"log": [result], "copy": scan(f"{text}-copy")}


def _last(text, ctx):
    ctx.once("last", lambda: text)
    raise ValueError(text)


def claims():
    inner = Graph("inner", Claim)
    inner.add("note", lambda text: {"log": [text * 20_000]})
    inner.edge(START, "note", END)
    graph = Graph("claims", Claim, inputs=["text", "account", "scan", "items", "iban"])
    graph.add("call_out", _call_out, retry=Retry(2, delay=0), undo=lambda: None)
    graph.add("each", lambda item: {"log": [item]})
    graph.add("inner", inner)
    check = Review(
        "Pay {text}?",
        description=lambda text: text,
        show=["scan", "log"],
        edit=["text"],
        labels=lambda text: {"approve": f"Pay {text}"},
        into="answer",
        assign=lambda text: ["managers", Guest(f"{text}@supplier.example")],
        quorum=2,
    )
    graph.add("check", check)
    graph.add("news", Wait("news", match=lambda text: text))
    graph.add("last", _last)
    graph.edge(START, "call_out")
    graph.map("call_out", "each", over="items", item="item", join="inner")
    graph.edge("each", "inner", "check", "news", "last", END)
    return kit.deploy(graph)


def start(graph, account, by):
    values = {"text": MARK, "iban": MARK, "account": account, "scan": scan(), "items": [f"{MARK}1", f"{MARK}2"]}
    budget = Budget(5, ask=Review("More for {text}?", show=["text"]))
    return runs.invoke(graph, values, thread=f"t-{MARK}", lane=MARK, idempotency_key=MARK, by=by, budget=budget)


class Story:
    """A run that failed at its last step and was released, and a fork of it that was cancelled at its review."""

    def __init__(self, settings):
        settings.AGENTFLOW = {
            "KEYS": [Fernet.generate_key()],
            "BASE_URL": "http://testserver",
            "NOTIFY": [f"{__name__}.unreachable"],
        }
        self.graph, self.account, self.starter = claims(), AccountFactory(name=MARK), UserFactory(username="sam")
        self.ana, self.ben = (UserFactory(username=name, groups=["managers"]) for name in ("ana", "ben"))
        run = kit.decide(start(self.graph, self.account, self.starter), by=self.ana, comment=MARK)
        self.fork = runs.advance(runs.fork(kit.after(run, "inner"), {"news": MARK}, by=self.starter))
        self.guests_link = reviews.link(self.fork.pending.get(), GUEST)
        reviews.reassign(run.pending.get(), ["managers", GUEST], by=None)
        kit.decide(run, by=self.ana, comment=MARK, changes={"text": f"{MARK}2"})
        kit.decide(run, by=self.ben, comment=MARK)
        for match in (f"{MARK}-unread", f"{MARK}2"):
            runs.send(self.graph, run.thread, "news", MARK, match=match, idempotency_key=match, by=self.starter)
        run = runs.advance(run)
        assert (run.status, run.error) == ("failed", f"ValueError: {MARK}2")
        runs.cancel(self.fork, undo=False)
        self.run = runs.release(run, undo=False)


def unreachable(notice):
    raise ConnectionError(MARK)


def tables_with(text):
    ours = {name: rows for name, rows in every_row().items() if name not in ("Account", "Ledger")}
    return {name for name, rows in ours.items() if text in repr(rows).lower()}


def remembering(**options):
    """Each turn adds its `text` to the thread's log."""
    return kit.flow(kit.node("note", lambda text: {"log": [text]}), release=False, **options)
