"""Graphs that share limits, for real workers."""

import time

from agentflow import Limit
from tests.engine.worker.flows import line

RATE, PER, TIMEOUT = 4, 0.5, 1
QUOTA = Limit("workers_quota", rate=RATE, per=PER)
ONE_AT_A_TIME = Limit("workers_one", concurrency=1, key=lambda probe: probe.folder)  # so each test has its own


def call(probe):
    probe.note("called", at=time.time())


def hold(probe, ctx):
    probe.hold(f"hold {ctx.attempt}")


def follow(probe):
    probe.note("followed", at=time.time(), was_let_go=probe.is_open("hold 1"))


calling = line("limited_calling", call, limits=[QUOTA])
calling_elsewhere = line("limited_calling_elsewhere", call, limits=[QUOTA], queue="other")
holding = line("limited_holding", hold, limits=[ONE_AT_A_TIME])
holding_briefly = line("limited_holding_briefly", hold, limits=[ONE_AT_A_TIME], timeout=TIMEOUT)
following = line("limited_following", follow, limits=[ONE_AT_A_TIME], queue="other")
