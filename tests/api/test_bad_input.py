"""Each refusal is a 4xx that names its cause, and writes nothing."""

import json
from base64 import b64encode

import pytest

from agentflow import runs
from agentflow.models import Run
from tests.api import flows
from tests.api.helpers import ROOT, every_row, waiting_payment
from tests.support.factories import UserFactory

pytestmark = pytest.mark.django_db


@pytest.fixture
def ids(api):
    run = waiting_payment()
    UserFactory(username="gone", is_active=False)
    paused = runs.invoke(flows.payment, pause_before=["draft"])
    found = {"run": run.pk, "head": run.head_id, "pending": run.pending.get().pk, "paused": paused.pk}
    before = every_row()
    yield found
    assert every_row() == before


def nested(depth):
    return b'{"extra": ' + b"[" * depth + b"]" * depth + b"}"


TAKING_STATE = {
    "runs/": b'{"graph": "api_payment", "input": %s}',
    "runs/{run}/edit/": b'{"changes": %s}',
    "runs/{paused}/resume/": b'{"update": %s}',
    "checkpoints/{head}/fork/": b'{"changes": %s}',
    "pending/{pending}/answer/": b'{"decision": "approve", "changes": %s}',
}
BAD_STATE = [
    (b'{"amount": ', "not valid JSON"),
    (b'{"amount": "\xff"}', "not valid JSON"),
    (b'{"amount": ' + b"9" * 5000 + b"}", "not valid JSON"),
    (b'{"amount": NaN}', 'as the string "NaN"'),
    (b'{"amount": 1e999}', "would be rounded"),
    (b'{"amount": 1e99999999999999999999}', "would be rounded"),
    (b'{"amount": 12345678901234567.89}', "would be rounded"),
    (b'{"amount": 1, "amount": 2}', "'amount' twice"),
    (b'{"amount": "1\\u0000"}', "NUL"),
    (b'{"\\u0000": 1}', "NUL"),
    (b'{"extra": [{"a": "\\ud800"}]}', "lone surrogate"),
    (b'{"\\udfff": 1}', "lone surrogate"),
    (b'{"amount": "\xed\xa0\x80"}', "lone surrogate"),
    (nested(100), "100 levels"),
    (nested(200_000), "100 levels"),
    (b"[]", "Expected a JSON object"),
    (b'"amount"', "Expected a JSON object"),
    (b'{"amount": "lots"}', "Invalid value for 'amount'"),
    (b'{"amount": "NaN"}', "Invalid value for 'amount'"),
    (b'{"amount": null}', "Invalid value for 'amount'"),
    (b'{"amount": true}', "Invalid value for 'amount'"),
    (b'{"amont": 1}', "Did you mean 'amount'"),
    (b'{"client": 1}', "not one of the keys"),
    (b'{"account": 999999}', "account"),
    (b'{"account": 1' + b"0" * 30 + b"}", "account"),
]


@pytest.mark.parametrize("path", TAKING_STATE)
def test_bad_state_is_refused_at_every_route_that_takes_it(api, ids, path):
    for state, cause in BAD_STATE:
        refusal = api.post(path.format(**ids), TAKING_STATE[path] % state, 400)
        assert cause in refusal["detail"] and refusal["fields"], state[:100]


@pytest.mark.parametrize("path", TAKING_STATE)
def test_many_unknown_keys_get_a_short_refusal(api, ids, path):
    many = json.dumps({f"key{number}": 0 for number in range(50_000)}).encode()
    for body in (TAKING_STATE[path] % many, many):
        assert len(api.post(path.format(**ids), body, 400)["fields"]) == 20


BAD_FIELDS = [
    ("runs/", {}, "graph"),
    ("runs/", {"graph": "api_chta"}, "graph"),
    ("runs/", {"graph": ["api_chat"]}, "graph"),
    ("runs/", {"graph": "api_chat", "inputs": {}}, "inputs"),
    ("runs/", {"graph": "api_payment", "input": {"secret": "x"}}, "secret"),
    *(("runs/", {"graph": "api_chat", "thread": bad}, "thread") for bad in ("t" * 201, "", " ", "a\nb", 1, True, {})),
    *(("runs/", {"graph": "api_chat", "if_busy": bad}, "if_busy") for bad in ("wait", None, [])),
    ("runs/{run}/cancel/", {"force": True}, "force"),
    ("runs/{paused}/resume/", {"step": "no"}, "step"),
    *(("runs/{run}/retry/", {"budget": bad}, "budget") for bad in ("-1", "NaN", "1e99", [], True, 10**14)),
    ("runs/{run}/edit/", {"goto": 1}, "goto"),
    ("pending/{pending}/answer/", None, "decision"),
    ("pending/{pending}/answer/", {"changes": {"amount": "1"}}, "decision"),
    ("pending/{pending}/answer/", {"decision": "aprove"}, "decision"),
    ("pending/{pending}/answer/", {"decision": "approve", "change": {"amount": "1"}}, "change"),
    ("pending/{pending}/answer/", {"decision": "approve", "changes": {"log": []}}, "log"),
    ("pending/{pending}/answer/", {"decision": "approve", "comment": "c" * 10_001}, "comment"),
    *(
        ("pending/{pending}/reassign/", {"users": bad}, "users")
        for bad in ([], "alice", [1], ["gone"], ["alice"] * 501)
    ),
    ("pending/{pending}/reassign/", {"users": ["alice"], "groups": ["mangers"]}, "groups"),
]


def test_a_bad_field_is_named(api, ids):
    for path, body, name in BAD_FIELDS:
        assert list(api.post(path.format(**ids), body, 400)["fields"]) == [name], body


def cursor(text):
    return "cursor=" + b64encode(text.encode()).decode()


BAD_QUERIES = [
    ("runs/?status=wating", "status"),
    ("runs/?thread=a%00b", "thread"),
    ("runs/?thread=" + "t" * 201, "thread"),
    ("runs/?" + "a=1&" * 2000, "__all__"),
    ("tags/?graph=%00", "graph"),
    ("pending/?thred=a", "thred"),
    ("pending/?key=a&key=b", "key"),
    *((f"runs/{{run}}/events/?after={bad}", "after") for bad in ("x", "-1", "1.5", "9" * 30, "%00")),
    *(
        (f"{path}?{bad}", "cursor")
        for path in ("runs/", "tags/", "pending/", "runs/{run}/checkpoints/")
        for bad in ("cursor=x", "cursor=%C3%A9", cursor("p=x"), cursor("p=%00"), cursor("p="), cursor("o=-1"))
    ),
    ("tags/?" + cursor("p=" + "9" * 30), "cursor"),
]


def test_a_bad_parameter_is_named(api, ids):
    for path, name in BAD_QUERIES:
        assert list(api.get(path.format(**ids), 400)["fields"]) == [name], path


def test_a_bad_header_is_named(api, ids):
    assert "Last-Event-ID" in api.stream(f"runs/{ids['run']}/events/", **{"Last-Event-ID": "x"}).body["fields"]
    for key in ("k" * 201, "", "a\0"):
        assert (
            "idempotency_key"
            in api.post("runs/", {"graph": "api_chat"}, 400, headers={"Idempotency-Key": key})["fields"]
        )


@pytest.mark.parametrize("body", [b"[]", b"null", b"1", b" ", b"{'graph': 1}"])
def test_a_body_must_be_a_json_object(api, ids, body):
    assert api.post(f"runs/{ids['run']}/cancel/", body, 400)["code"] == "parse_error"


def test_a_form_is_refused(api, ids):
    path = f"runs/{ids['paused']}/resume/"
    api.post(path, b'{"step": true}', 415, content_type="application/x-www-form-urlencoded")
    assert api.client.post(ROOT + path, {"step": "true"}).status_code == 415


def test_a_body_with_no_length_is_not_taken_for_an_empty_one(api, ids):
    api.post(f"runs/{ids['paused']}/resume/", None, 411, headers={"Transfer-Encoding": "chunked"})


def test_an_oversized_body_names_its_limit(api, ids, settings):
    def refusal(size, status):
        return api.post("runs/", {"graph": "api_payment", "input": {"extra": "x" * size}}, status)["detail"]

    assert "DATA_UPLOAD_MAX_MEMORY_SIZE" in refusal(3_000_000, 413)
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE, settings.AGENTFLOW = None, {"MAX_STATE_BYTES": 1000}
    assert "MAX_STATE_BYTES" in refusal(3_000_000, 413)
    assert "MAX_STATE_BYTES" in refusal(1001, 400)


@pytest.mark.parametrize("path", ["runs/1/", "runs/%00/events/", "checkpoints/%ED%A0%80/", "pending/x/", "graphs/%00/"])
def test_a_malformed_id_is_not_found(api, path):
    assert api.get(path, 404)["code"] == "not_found"


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "OPTIONS", "DISPATCH"])
def test_another_method_is_refused(api, ids, method):
    response = api.send(method, f"runs/{ids['run']}/cancel/")
    assert (response.status_code, response["Allow"]) == (405, "POST")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it_is_read_like_clean_json(api, encoding):
    text = '{\r\n "graph": " api_payment ", "thread": "é ", "if_busy": "join ",\r\n "input": {"amount": 7.10}}\r\n'
    api.post("runs/", text.encode(encoding), 201, content_type="Application/JSON; charset=utf-8")
    run = Run.objects.get()
    assert (run.thread, str(run.state["amount"])) == ("é", "7.1")


def test_what_is_just_within_the_limits_is_kept(api):
    extra = [json.loads(nested(96)), "\U0001f600", 10**40]
    body = api.post("runs/", {"graph": "api_payment", "thread": "t" * 200, "input": {"extra": extra}}, 201)
    assert body["state"]["extra"] == extra
    assert (
        api.post("runs/", b'{"graph": "api_payment", "input": {"ratio": 0.10000000000000001}}', 201)["state"]["ratio"]
        == 0.1
    )
