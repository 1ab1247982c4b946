"""A payment gateway on loopback. No fault reaches it, so its ledger says what really happened outside."""

import json
import os
import select
import socket
import threading
import time
from dataclasses import dataclass
from socketserver import StreamRequestHandler, ThreadingTCPServer

from tests.chaos import hooks


@dataclass(kw_only=True)
class Call:
    kind: str  # "charge" or "refund"
    key: str  # a refund bears that of its charge
    run: str
    cluster: str
    pid: int
    amount: int = 0
    takes: float = 0
    loses_reply: bool = False
    limits: dict | None = None  # the key in each limit that its step has
    start: list | None = None  # two times, between which its attempt started

    arrived: float
    ended: float | None = None  # just before the reply, or when the caller died


class Gateway(ThreadingTCPServer):
    """It charges once for each key. A refund reverses its key's charge, and bars one that is still on its way."""

    daemon_threads = True
    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.charges, self.barred = [], {}, set()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def receive(self, request):
        with self._lock:
            call = Call(**request, arrived=time.time())
            self.calls.append(call)
            if call.kind == "refund":
                self.barred.add(call.key)
            elif call.key not in self.barred:
                self.charges.setdefault(call.key, call)
        return call

    def in_progress(self):
        return [call for call in self.calls[-100:] if call.ended is None]


class _Handler(StreamRequestHandler):
    def handle(self):
        if not (line := self.rfile.readline()):
            return
        call = self.server.receive(json.loads(line))
        has_hung_up = select.select([self.connection], [], [], call.takes)[0]
        call.ended = time.time()
        if not (has_hung_up or call.loses_reply):
            self.wfile.write(b"done\n")


def call(ctx, kind, key, **details):
    """For a step. It has no timeout, so a call never outlasts an attempt that is alive."""
    request = {"kind": kind, "key": key, "run": str(ctx.run_id), "cluster": hooks.CLUSTER, "pid": os.getpid()}
    hooks.reach("before-call")
    with socket.create_connection(("127.0.0.1", int(os.environ["CHAOS_GATEWAY"]))) as channel:
        channel.sendall(json.dumps({**request, **details}).encode() + b"\n")
        reply = channel.recv(100)
    hooks.reach(f"after-{kind}")
    if not reply:
        raise ConnectionResetError("The gateway did not answer.")
