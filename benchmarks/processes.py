"""The processes that do the work, so that compiling is parallel and a crash or a hang costs only its own row."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

_Answer = TypeVar("_Answer")


def pool(workers: int) -> ProcessPoolExecutor:
    """Workers are forked from a server that has done the imports, but has not opened the device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.catalogue"])
    return ProcessPoolExecutor(workers, context)


class Worker:
    """Runs one call at a time, in a process that is replaced after any failure."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start()

    def _start(self) -> None:
        self._pool = pool(1)
        self._pid = self._pool.submit(os.getpid).result()

    def call(self, function: Callable[..., _Answer], *arguments: Any) -> _Answer:
        future = self._pool.submit(function, *arguments)
        try:
            return future.result(self.timeout)
        except Exception as error:
            hangs = not future.done()
            if not isinstance(error, BrokenExecutor):
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            self._start()
            if hangs:
                raise TimeoutError(f"no answer in {self.timeout:g} s") from None
            raise

    def close(self) -> None:
        self._pool.shutdown()
