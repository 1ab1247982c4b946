"""The one event loop on which this process makes its model calls.

A model's HTTP client belongs to the loop that first used it, while steps run on many threads. With one loop, they
can share a model, and its connections outlast a step.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

# By process id, since a forked worker inherits its parent's loop but not the thread that runs it.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="agentflow-models", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[os.getpid()])
