"""Real HTTP clients against a loopback gateway: what is retried, how soon, and what an agent's model may hear of."""

import socket
import subprocess
import sys
import time
from email.utils import formatdate
from functools import partial

import pytest

from agentflow import Retry, runs
from agentflow.agents import Agent, Tool
from agentflow.graph.outside_errors import is_transient, may_have_acted, retry_after
from agentflow.testing import drain
from tests.agents.scripts import Script, call, invoke
from tests.support.gateway import (
    CLIENTS,
    OK,
    SILENCE,
    Gateway,
    aws_client,
    by_aiohttp,
    by_botocore,
    by_httpx,
    by_requests,
    by_stripe,
    by_urllib,
    reply,
)
from tests.support.kit import events, flow, fresh, node

each_client = pytest.mark.parametrize("client", CLIENTS)
PASSING, UNKNOWN, REFUSED = (True, True), (False, True), (False, False)
"""Whether it is retried, and whether it is in doubt."""


@pytest.fixture
def gateway():
    with Gateway() as running:
        yield running


@pytest.fixture
def error_of(gateway):
    def meet(client, *replies):
        gateway.replies += replies
        return raised(client, gateway.url)

    return meet


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    pytest.fail("Nothing was raised.")


def judged(error):
    return is_transient(error), may_have_acted(error)


REPLIES = {
    "503": (reply(503), PASSING),
    "502 from a proxy": (reply(502, b"<html>Bad gateway</html>"), PASSING),
    "408": (reply(408), PASSING),
    "429": (reply(429), PASSING),
    "hung up": (b"", PASSING),
    "not HTTP": (b"nonsense\r\n\r\n", PASSING),
    "cut body": (OK[:-5], PASSING),
    "cut chunk": (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n{", PASSING),
    "400": (reply(400), REFUSED),
    "402": (reply(402), REFUSED),
    "404": (reply(404), REFUSED),
}


@each_client
@pytest.mark.parametrize("name", REPLIES)
def test_every_client_is_read_alike(error_of, client, name):
    data, verdict = REPLIES[name]
    assert judged(error_of(client, data)) == verdict


@each_client
def test_silence_and_a_closed_port_are_passing(error_of, client):
    assert judged(error_of(partial(client, timeout=0.05), SILENCE)) == PASSING
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert judged(raised(client, f"http://127.0.0.1:{deaf.getsockname()[1]}")) == PASSING


@pytest.mark.parametrize("client", [one for one in CLIENTS if one is not by_botocore])  # which takes it for a success
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/html"}, {"Content-Encoding": "gzip"}], ids=str)
def test_an_unreadable_success_is_in_doubt(error_of, client, headers):
    assert may_have_acted(error_of(client, reply(200, b"<html>Paid</html>", headers)))


def test_any_error_from_inside_a_client_is_in_doubt(error_of):
    error = error_of(by_httpx, reply(200, b'"\xe9"'))
    assert (type(error), judged(error)) == (UnicodeDecodeError, UNKNOWN)


@each_client
def test_a_conflict_is_in_doubt(error_of, client):
    assert judged(error_of(client, reply(409))) == (PASSING if client is by_stripe else UNKNOWN)


@pytest.mark.parametrize("client", [by_requests, by_httpx, by_aiohttp])
def test_a_refusal_after_a_redirected_write_is_in_doubt(error_of, client):
    assert judged(error_of(client, reply(303, headers={"Location": "/receipt"}), reply(404))) == UNKNOWN


@pytest.mark.parametrize(
    ("client", "data", "verdict"),
    [
        (by_stripe, reply(500, headers={"Stripe-Should-Retry": "false"}), UNKNOWN),
        (by_stripe, reply(429, headers={"Stripe-Should-Retry": "false"}), UNKNOWN),
        (by_stripe, reply(400, headers={"Stripe-Should-Retry": "true"}), PASSING),
        (by_stripe, reply(402, headers={"Stripe-Should-Retry": "false"}), REFUSED),
        (by_stripe, reply(400, {"error": {"code": "rate_limit"}}), PASSING),
        (by_stripe, reply(400, {"error": {"type": "idempotency_error"}}), UNKNOWN),
        (by_botocore, reply(400, {"__type": "ThrottlingException"}), PASSING),
        (by_botocore, reply(400, {"__type": "ProvisionedThroughputExceededException"}), PASSING),
        (by_botocore, reply(400, {"__type": "IdempotentParameterMismatch"}), UNKNOWN),
        (by_botocore, reply(400, {"__type": "ResourceNotFoundException"}), REFUSED),
    ],
    ids=lambda value: "reply" if isinstance(value, bytes) else None,
)
def test_a_services_own_word_outranks_the_status(error_of, client, data, verdict):
    assert judged(error_of(client, data)) == verdict


def test_a_download_from_aws_that_is_cut_is_passing(error_of):
    def download(url):
        with aws_client("s3", url) as client:
            client.get_object(Bucket="receipts", Key="1")["Body"].read()

    assert judged(error_of(download, OK[:-5])) == PASSING


def test_a_request_that_was_never_sent_is_not_in_doubt(gateway):
    with aws_client("kinesis", gateway.url) as client:
        assert judged(raised(client.put_record)) == REFUSED
    assert judged(raised(by_requests, "/pay")) == judged(raised(by_aiohttp, "/pay")) == REFUSED


@pytest.mark.parametrize(
    ("how", "verdict"), [("from", PASSING), ("group", PASSING), ("unwrapped", PASSING), ("from None", UNKNOWN)]
)
def test_a_wrapped_error_is_judged_by_what_it_wraps(error_of, how, verdict):
    def wrapping(url):
        try:
            by_urllib(url)
        except OSError as error:
            if how == "unwrapped":
                raise error from ExceptionGroup("tasks", [error])
            outer = ExceptionGroup("tasks", [error]) if how == "group" else RuntimeError("Not paid.")
            raise outer from (error if how == "from" else None)

    error = error_of(wrapping, reply(503, headers={"Retry-After": "7"}))
    assert (judged(error), retry_after(error)) == (verdict, 7 if verdict == PASSING else 0)
    assert judged(error_of(wrapping, reply(402))) == REFUSED


@each_client
@pytest.mark.parametrize("body", [None, b"<html>Busy</html>"])
def test_retry_after_is_found(error_of, client, body):
    assert retry_after(error_of(client, reply(503, body, {"retry-AFTER": "120"}))) == 120


@pytest.mark.parametrize("written", [partial(formatdate, usegmt=True), lambda at: time.asctime(time.gmtime(at))])
def test_a_retry_after_date_is_in_utc(error_of, settings, written):
    settings.TIME_ZONE = "Asia/Tokyo"
    error = error_of(by_urllib, reply(503, headers={"Retry-After": written(time.time() + 7200)}))
    assert retry_after(error) == pytest.approx(7200, abs=600)


@each_client
def test_a_step_waits_as_asked_and_pays_once(db, gateway, client):
    def pay(ctx):
        client(gateway.url, ctx.idempotency_key)

    gateway.replies = [reply(503, headers={"Retry-After": "600"})]
    run = runs.invoke(flow(node("pay", pay, atomic=False, retry=Retry())))
    drain(advance=600)
    assert (fresh(run).status, len(gateway.paid)) == ("completed", 1)
    assert [event.data["delay"] for event in events(run, "retry")] == [600]


@each_client
@pytest.mark.parametrize("delegated", [False, True])
def test_an_agent_pays_once_when_the_gateway_fails_after_paying(db, gateway, client, delegated):
    def pay(ctx):
        client(gateway.url, ctx.idempotency_key)

    gateway.replies = [reply(503)]
    model, tools = Script(call("pay"), "Paid"), [Tool(pay, atomic=False)]
    if delegated:
        run = invoke(Script(call("clerk", prompt="Pay."), "Paid"), tools=[Agent("clerk", model, tools=tools)])
    else:
        run = invoke(model, tools=tools)
    assert (run.status, len(model.requests)) == ("failed", 1)
    assert runs.advance(runs.retry(run)).status == "completed"
    assert (model.heard(), len(gateway.paid)) == (["Done."], 1)


@each_client
def test_the_model_hears_of_a_refusal(db, gateway, client):
    gateway.replies = [reply(402)]
    model = Script(call("pay"), "Declined")
    assert invoke(model, tools=[Tool(lambda: client(gateway.url), name="pay", atomic=False)]).status == "completed"
    assert model.heard()[0].startswith("The call failed.")


def test_a_tool_that_misreads_its_reply_is_in_doubt(db, gateway):
    model = Script(call("pay"), "Sorry")
    run = invoke(model, tools=[Tool(lambda: by_httpx(gateway.url)["total"], name="pay", atomic=False)])
    assert (run.status, len(model.requests)) == ("failed", 1)


def test_the_model_hears_that_a_tools_own_refusal_undid_nothing(db):
    def pay():
        raise ValueError("Too much.")

    model = Script(call("pay"), "Sorry")
    invoke(model, tools=[Tool(pay, atomic=False)])
    assert model.heard() == [
        "The call failed. ValueError: Too much.\n\nWhatever the tool did before this error still stands."
    ]


def test_no_client_is_imported():
    program = """
import sys, django
from django.conf import settings
settings.configure(INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "agentflow"], SECRET_KEY="x")
django.setup()
import agentflow.agents, agentflow.runs
from agentflow.graph import outside_errors as errors
errors.is_transient(ValueError()), errors.may_have_acted(ValueError()), errors.retry_after(ValueError())
print(*{"aiohttp", "botocore", "httpx", "requests", "stripe", "urllib3"} & sys.modules.keys())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
