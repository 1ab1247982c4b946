"""Calls that start at the same moment, each on its own thread and database connection."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django.core.exceptions import ObjectDoesNotExist
from django.db import connection

from agentflow import AgentflowError
from tests.support.matrix import rounds

ROUNDS = range(rounds(20))


def race(*calls, jitter=0.003):
    """Returns what each call returned, or the refusal that it raised. Any other error fails the test.

    Up to `jitter` seconds' head start, given at random, lets each side win some rounds.
    """
    barrier = threading.Barrier(len(calls))

    def contend(call):
        try:
            connection.ensure_connection()
            barrier.wait(60)
            time.sleep(random.uniform(0, jitter))
            return call()
        except (AgentflowError, ObjectDoesNotExist) as refusal:
            return refusal
        finally:
            connection.close()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(contend, calls))


def winners(outcomes):
    return [outcome for outcome in outcomes if not isinstance(outcome, Exception)]


def refusals(outcomes):
    return [outcome for outcome in outcomes if isinstance(outcome, Exception)]
