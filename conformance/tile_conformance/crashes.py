"""A kernel that hangs or breaks its device ends its worker, and leaves the cause for the report."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from tile_conformance.subject import Subject

PATIENCE_SECONDS = 30


def note_of(subject: Subject, case: str) -> Path:
    return subject.settings.scratch / hashlib.sha256(case.encode()).hexdigest()


def leave_note(subject: Subject, case: str, text: str) -> None:
    """Says what a case is doing, in case it does not come back."""
    note_of(subject, case).write_text(text, encoding="utf-8")


def _abandon(subject: Subject, case: str, cause: str) -> None:
    with note_of(subject, case).open("a", encoding="utf-8") as note:
        note.write(cause)
    os._exit(1)


@contextlib.contextmanager
def patience() -> Iterator[None]:
    """Interrupts a compiler or simulator that spins. It counts processor time, so a busy machine does no harm."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"no answer in {PATIENCE_SECONDS} s of processor time")

    if not hasattr(signal, "SIGPROF") or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextlib.contextmanager
def watch(subject: Subject, case: str) -> Iterator[None]:
    # A kernel on the host's processor shares it with whatever else runs.
    seconds = PATIENCE_SECONDS * (4 if subject.device == "cpu" else 1)
    timer = threading.Timer(seconds, _abandon, (subject, case, f"no answer in {seconds} s"))
    timer.start()
    try:
        yield
    except Exception as error:
        try:
            torch.ones(1, device=subject.device).cpu()
        except RuntimeError:
            _abandon(subject, case, f"the kernel broke the device: {error}")
        raise
    finally:
        timer.cancel()
