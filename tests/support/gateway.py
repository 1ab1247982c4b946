"""A loopback payment gateway that misbehaves on demand, and a call to it through each real HTTP client."""

import json
import os
import threading
import urllib.request
from contextlib import closing
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import botocore.config
import botocore.session
import httpx
import requests
import stripe
from asgiref.sync import async_to_sync


def reply(status, body=None, headers=None):
    """The bytes of a reply. A body that is not bytes goes as JSON."""
    body = {"error": {"message": "No."}} if body is None else body
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Content-Type": "application/json", "Content-Length": len(data), "Connection": "close", **(headers or {})}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Status\r\n{head}\r\n".encode() + data


OK = reply(200, {"id": "paid"})
SILENCE = None


class Gateway(ThreadingHTTPServer):
    """Gives `replies` in order, and then `OK`. It pays once for each key, whatever it replies."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.paid = [], set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paid.add(self.headers["Idempotency-Key"])
        data = self.server.replies.pop(0) if self.server.replies else OK
        if data is SILENCE:
            self.rfile.read()  # until the client hangs up
        else:
            self.wfile.write(data)

    do_GET = do_POST


def _session():
    session = requests.Session()
    session.trust_env = False
    return session


def by_requests(url, key="key", timeout=30):
    with _session() as session:
        response = session.post(url, headers={"Idempotency-Key": key}, timeout=timeout)
    response.raise_for_status()
    return response.json()


def by_httpx(url, key="key", timeout=30):
    # Loading certificates is slow, and plain HTTP needs none.
    with httpx.Client(trust_env=False, verify=False, follow_redirects=True, timeout=timeout) as client:
        return client.post(url, headers={"Idempotency-Key": key}).raise_for_status().json()


def by_urllib(url, key="key", timeout=30):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, b"", {"Idempotency-Key": key}), timeout=timeout) as response:
        return json.load(response)


def by_aiohttp(url, key="key", timeout=30):
    async def post():
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session,
            session.post(url, headers={"Idempotency-Key": key}) as response,
        ):
            response.raise_for_status()
            return await response.json()

    return async_to_sync(post)()


def by_stripe(url, key="key", timeout=30):
    stripe.enable_telemetry = False
    with _session() as session:
        http = stripe.RequestsClient(timeout=timeout, session=session)
        client = stripe.StripeClient("sk_test_x", base_addresses={"api": url}, max_network_retries=0, http_client=http)
        return client.v1.refunds.create({"amount": 5}, {"idempotency_key": key}).id


@cache
def _aws_session():
    session = botocore.session.Session()
    session.set_config_variable("config_file", os.devnull)
    session.set_config_variable("credentials_file", os.devnull)
    return session


def aws_client(service, url, timeout=30):
    config = botocore.config.Config(
        retries={"total_max_attempts": 1}, proxies={}, read_timeout=timeout, defaults_mode="legacy"
    )
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    return closing(_aws_session().create_client(service, "us-east-1", endpoint_url=url, config=config, **keys))


def by_botocore(url, key="key", timeout=30):
    with aws_client("kinesis", url, timeout) as client:
        client.meta.events.register(
            "before-sign", lambda request, **_: request.headers.add_header("Idempotency-Key", key)
        )
        client.put_record(StreamName="payments", Data=b"5", PartitionKey=key)


CLIENTS = [by_requests, by_httpx, by_urllib, by_aiohttp, by_stripe, by_botocore]
