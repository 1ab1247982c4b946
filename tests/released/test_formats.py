"""Runs that a release stored open whole, and finish, under today's code and migrations."""

import json

import pytest

from tests.released.write import HERE, in_process


@pytest.fixture(scope="module", params=sorted((HERE / "formats").glob("*.json")), ids=lambda path: path.stem)
def path(request):
    return request.param


@pytest.fixture(scope="module")
def fixture(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def report(path, new_database):
    with new_database() as url:
        return in_process("opening", url, path)


@pytest.fixture
def expected(fixture):
    from tests.released.stories import STORIES  # here, so that its graphs stay out of other modules' tests

    return lambda what: {thread: getattr(STORIES[thread], what) for thread in fixture["threads"]}


def kept(found, released):
    """`found`, less the keys that an event's data has gained since."""
    if "seq" in released and isinstance(released["data"], dict):
        return {**found, "data": {key: value for key, value in found["data"].items() if key in released["data"]}}
    return found


def test_everything_reads_as_it_did(fixture, report):
    assert report["read"].keys() == fixture["read"].keys()
    for name, released in fixture["read"].items():
        assert kept(report["read"][name], released) == released, name


def test_every_page_and_route_opens(report):
    assert {address: status for address, status in report["pages"].items() if status != 200} == {}
    assert sum("/inbox/" in address for address in report["pages"]) > 10


def test_a_worker_takes_the_old_message(report):
    assert report["failed tasks"] == []
    assert any("Processed 'agentflow.engine.shift.work'" in line for line in report["message"])


def test_a_worker_moves_what_is_due_and_nothing_else(report, expected):
    assert report["rests"] == expected("rests")


def test_every_run_finishes_with_each_business_row_written_once(report, expected):
    assert report["errors"] == []
    assert report["ends"] == expected("ends")
    assert report["rows"] == {thread: sorted(rows) for thread, rows in expected("rows").items()}


def test_no_question_is_asked_again(report, expected):
    assert report["asks"] == expected("asks")


def test_every_run_can_be_erased(report):
    assert report["erased"] == [["{}", "Erased", False]]
