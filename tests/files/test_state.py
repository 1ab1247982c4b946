"""Files as values: how they come in, and how they travel through a run."""

import io
import operator
from typing import Annotated, TypedDict

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.files import File as DjangoFile
from django.core.files.base import ContentFile
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.db.models.fields.files import FieldFile, FileField
from django.test.utils import CaptureQueriesContext
from pydantic import BaseModel, Field

from agentflow import (
    END,
    START,
    Conflict,
    File,
    Graph,
    InvalidAnswer,
    InvalidState,
    Recover,
    append,
    register,
    reviews,
    runs,
)
from agentflow.graph.codec import Key
from agentflow.testing import drain
from tests.files import flows
from tests.files.flows import Line, order, pdf, read
from tests.files.storage import Bucket
from tests.files.test_pruning import prune

pytestmark = pytest.mark.django_db(transaction=True)


class Work(TypedDict, total=False):
    files: list[File]
    file: File
    copies: Annotated[list[File], append]
    reduced: Annotated[list[File], operator.add]
    few: Annotated[list[File], Field(max_length=2), append]
    text: str


def one_step(step, state=Work, graph_options=None, **options):
    graph = Graph("one_step", state, **(graph_options or {}))
    graph.add("step", step, **options)
    graph.edge(START, "step", END)
    return register(graph)


def test_a_step_gets_the_name_size_type_and_bytes(stored):
    graph = one_step(lambda file: {"text": f"{file.name} {file.size} {file.content_type} {read(file)}"})
    assert runs.invoke(graph, {"file": pdf()}).state["text"] == "quote.pdf 5 application/pdf b'quote'"
    assert stored() == [b"quote"]


class Claim(BaseModel):
    proof: dict[str, File]


@pytest.mark.parametrize(
    ("annotation", "make", "find"),
    [
        (File | None, lambda: pdf(), lambda value: value),
        (str | File, lambda: pdf(), lambda value: value),
        (tuple[int, File], lambda: (1, pdf()), lambda value: value[1]),
        (list[Line], lambda: [Line("taxi"), Line("hotel", pdf())], lambda value: value[1].receipt),
        (list[Line], lambda: [{"what": "hotel", "receipt": pdf()}], lambda value: value[0].receipt),
        (Claim, lambda: Claim(proof={"a": pdf()}), lambda value: value.proof["a"]),
    ],
)
def test_a_file_works_inside_other_types(annotation, make, find, stored):
    graph = one_step(lambda given: {"made": make()}, TypedDict("State", {"given": annotation, "made": annotation}))
    state = runs.invoke(graph, {"given": make()}).state
    assert read(find(state["given"])) == read(find(state["made"])) == b"quote"
    assert len(stored()) == 2


def test_the_other_side_of_a_union_is_left_alone():
    assert Key("either", File | str | None).encode("text", None) == "text"
    assert Key("either", list[File | None]).encode([None], None) == [None]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_route_reads_the_file_that_its_step_made(atomic):
    graph = Graph("routed", Work)
    graph.add("make", lambda: {"file": ContentFile("zoë", "a.txt")}, atomic=atomic)
    graph.add("right", lambda: {"text": "right"})
    graph.edge(START, "make")
    graph.route("make", lambda file: "right" if read(file).decode() == "zoë" else END, ["right", END])
    graph.edge("right", END)
    state = runs.invoke(register(graph)).state
    assert (state["text"], state["file"].size, state["file"].content_type) == ("right", 4, "text/plain")


def test_an_async_step_and_on_error_can_return_files():
    async def make():
        return {"file": ContentFile(b"async", "a.txt")}

    graph = Graph("made", Work)
    graph.add("make", make)
    graph.add("fail", lambda: 1 / 0, on_error=lambda error: Recover.result({"copies": [pdf(b"instead")]}))
    graph.edge(START, "make", "fail", END)
    run = runs.start(register(graph))
    drain()
    run.refresh_from_db()
    assert (read(run.state["file"]), read(run.state["copies"][0])) == (b"async", b"instead")


def test_branches_and_subgraphs_share_bytes_and_bring_their_own(stored):
    child = Graph("child", TypedDict("Child", {"source": File | None, "cover": File, "result": File}, total=False))
    child.add("join", lambda source, cover: {"result": ContentFile(read(cover) + read(source), "joined")})
    child.edge(START, "join", END)
    graph = Graph("parent", Work)
    graph.add("copy", lambda file: {key: [pdf(read(file).upper())] for key in ("copies", "reduced", "few")})
    takes = {"source": lambda copies: copies[1], "cover": lambda: pdf(b"+")}
    graph.add("child", child, takes=takes, gives={"result": "file"})
    graph.map(START, "copy", over="files", item="file", join="child")
    graph.edge("copy", "child", END)
    run = runs.invoke(register(graph), {"files": [pdf(b"a"), pdf(b"b")], "reduced": [pdf(b"first")]})
    assert run.status == "completed", run.error
    assert [read(one) for one in run.state["reduced"]] == [b"first", b"A", b"B"]
    assert run.state["copies"] == run.state["few"]
    assert read(run.state["file"]) == b"+B"
    assert stored().count(b"a") == 1
    prune()
    assert stored() == []


def test_an_edit_a_change_and_a_fork_take_files():
    run = runs.invoke(flows.purchase, order())
    first = run.head
    runs.advance(runs.edit(run, {"quote": pdf(b"edited")}))
    assert read(run.pending.get().values["quote"]) == b"edited"
    answered = reviews.answer(run.pending.get(), by=None, changes={"photos": [pdf(b"changed")]})
    assert read(answered.decisions.get().changes["photos"][0]) == b"changed"
    assert read(runs.advance(run).state["photos"][0]) == b"changed"
    assert read(runs.fork(first, {"terms": pdf(b"forked")}).state["terms"]) == b"forked"
    assert read(first.state["quote"]) == b"quote"


def test_the_same_file_again_is_no_change():
    pending = runs.invoke(flows.purchase, order()).pending.get()
    assert reviews.answer(pending, by=None, changes={"quote": pdf()}).decisions.get().changes == {}


@pytest.mark.parametrize("wrap", [lambda upload: upload, File])
def test_a_reviews_form_checks_a_file(wrap):
    run = runs.invoke(flows.formed, order())
    with pytest.raises(InvalidAnswer, match="Only a PDF"):
        reviews.answer(run.pending.get(), by=None, changes={"quote": wrap(pdf(name="quote.exe"))})
    reviews.answer(run.pending.get(), by=None, changes={"quote": wrap(pdf(b"better"))})
    assert read(runs.advance(run).state["quote"]) == b"better"


def test_a_reviews_form_leaves_an_untouched_file():
    pending = runs.invoke(flows.formed, order()).pending.get()
    assert reviews.answer(pending, by=None, changes={"amount": 6}).decisions.get().changes == {"amount": 6}


def test_a_message_keeps_its_file_until_it_is_taken(stored):
    run = runs.start(flows.delivery, thread="t")
    for content in (b"one", b"repeated", b"two"):
        runs.send(
            flows.delivery,
            "t",
            "again" if content == b"two" else "signed",
            [pdf(content)],
            idempotency_key=content == b"two",
        )
    prune()
    assert [read(one) for one in runs.advance(run).state["papers"]] == stored() == [b"one", b"two"]


def test_a_run_in_line_keeps_its_input():
    first = runs.start(flows.purchase, order(), thread="t")
    second = runs.start(flows.purchase, order(quote=pdf(b"second")), thread="t", if_busy="enqueue")
    runs.cancel(first)
    prune()
    assert read(runs.advance(second).state["quote"]) == b"second"


def test_a_repeated_start_is_known_by_its_files_contents(stored):
    first, again = (runs.start(flows.purchase, order(), idempotency_key="k") for _ in range(2))
    assert first == again and stored() == [b"quote"]
    with pytest.raises(Conflict):
        runs.start(flows.purchase, order(quote=pdf(b"other")), idempotency_key="k")


def test_a_description_is_not_a_file():
    plain = runs.start(flows.purchase, order()).head._plain_state()["quote"]
    for given in ({"quote": plain}, {"lines": [{"what": "x", "receipt": plain}]}, {"quote": "/etc/hosts"}):
        with pytest.raises(InvalidState, match="expected a Django File"):
            runs.start(flows.purchase, given)
    with pytest.raises(InvalidState, match="already holds"):
        Key("quote", File).parse(plain)
    with pytest.raises(ValueError, match="expected a Django File"):
        Claim.model_validate({"proof": {"a": plain}})


def test_a_map_makes_no_file_of_a_dict():
    plain = runs.start(flows.purchase, order()).head._plain_state()["quote"]
    graph = Graph("mistyped", TypedDict("State", {"items": list[dict], "file": File}, total=False))
    graph.add("use", lambda file: None)
    graph.map(START, "use", over="items", item="file", join=END)
    graph.edge("use", END)
    assert "already holds" in runs.invoke(register(graph), {"items": [plain]}).error


@pytest.mark.parametrize(
    ("name", "claimed", "expected"),
    [
        ("../../etc/passwd", None, ("passwd", "application/octet-stream")),
        ("C:\\fakepath\\Größe.PDF ", "application/octet-stream", ("Größe.PDF", "application/pdf")),
        ("a\r\nb\x00\u202efdp.exe", "Text/Plain; charset=x", ("abfdp.exe", "text/plain")),
        ("a\ud800.png", "image/png\r\nSet-Cookie: a", ("a.png", "image/png")),
        ("..", "", ("file", "application/octet-stream")),
        (None, "", ("file", "application/octet-stream")),
        ("x" * 999 + ".png", "", ("x" * 179 + "…" + "x" * 16 + ".png", "image/png")),
    ],
)
def test_names_and_types_are_cleaned(name, claimed, expected):
    content = ContentFile(b"", name)
    content.content_type = claimed
    file = File(content)
    assert (file.name, file.content_type) == expected


def test_the_size_is_counted_and_limited(settings, stored):
    settings.AGENTFLOW = {"MAX_FILE_BYTES": 5}
    lying = SimpleUploadedFile("big.pdf", b"123456")
    lying.size = 1
    for given in ({"quote": lying}, {"lines": [Line("x", pdf(b"123456", "big.pdf"))]}):
        with pytest.raises(InvalidState, match=r"“big\.pdf” is too large\. A file can be at most 5\sbytes"):
            runs.start(flows.purchase, given)
    assert stored() == []
    assert runs.start(flows.purchase, order()).state["quote"].size == 5


def test_a_source_may_be_read_closed_or_changed(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"disk")
    with path.open("rb") as opened:
        closed = DjangoFile(opened)
    used, stream = pdf(), io.BytesIO(b"early")
    used.read()
    early = File(DjangoFile(stream))
    stream.close()
    run = runs.start(flows.purchase, {"photos": [closed, used, early]})
    path.write_bytes(b"changed")
    assert [read(one) for one in run.state["photos"]] == [b"disk", b"quote", b"early"]
    with pytest.raises(InvalidState, match="while it is open"):
        runs.start(flows.purchase, {"quote": DjangoFile(stream)})


def test_a_models_file_is_copied(stored):
    field = FileField()
    kept = FieldFile(None, field, field.storage.save("invoices/a.pdf", pdf()))
    file = runs.start(flows.purchase, {"quote": kept}).state["quote"]
    field.storage.delete(kept.name)
    assert (file.name, read(file), kept.closed) == ("a.pdf", b"quote", True)
    with pytest.raises(InvalidState, match="cannot be opened"):
        runs.start(flows.purchase, {"quote": FieldFile(None, field, "gone.pdf")})


def test_a_storage_that_renames_is_refused(monkeypatch, stored):
    monkeypatch.setattr(Bucket, "get_available_name", lambda self, name, max_length=None: f"{name}-1")
    with pytest.raises(ImproperlyConfigured, match="renames"):
        runs.start(flows.purchase, order())
    assert stored() == []


def test_a_graph_without_files_touches_neither_their_table_nor_the_storage(settings, monkeypatch):
    settings.STORAGES = {}
    monkeypatch.setattr("agentflow.engine.state.files.GRAPHS", {})
    graph = one_step(lambda: {"text": "done"}, TypedDict("Plain", {"text": str}))
    with CaptureQueriesContext(connection) as queries:
        assert runs.invoke(graph, {"text": ""}, idempotency_key="k").status == "completed"
    assert queries and not [one for one in queries if "filehold" in one["sql"]]
    assert prune() == 1
