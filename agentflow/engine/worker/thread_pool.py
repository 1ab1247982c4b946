"""The threads on which a worker moves runs."""

import os
import queue
import threading
from collections.abc import Callable


class Threads:
    """Reuses idle threads, and starts one when there is none: a timed-out step may keep its thread for ever."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def run(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="agentflow-step", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()
            self._idle.release()


threads = Threads()
os.register_at_fork(after_in_child=threads.reset)
