"""A search's progress and results, on standard error."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from tilelang_core.runtime.tuning.store import Trial

_ROWS, _LOGGED_STEPS = 10, 5


class Display:
    def __init__(self, title: str, enabled: bool) -> None:
        self._title = title
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)

    @contextlib.contextmanager
    def stage(self, name: str, total: int) -> Iterator[Callable[[], None]]:
        """Gives a function to call after each step. A terminal gets a bar, and a log a few lines."""
        label = f"{self._title}: {name}"
        _, bar, _, remaining = Progress.get_default_columns()
        columns = TextColumn("{task.description}", markup=False), bar, MofNCompleteColumn(), remaining
        live = self._console.is_terminal or self._console.is_jupyter
        progress = Progress(*columns, console=self._console, transient=True, refresh_per_second=2, disable=not live)
        task = progress.add_task(label, total=total)

        def advance() -> None:
            progress.advance(task)
            done = int(progress.tasks[0].completed)
            if not live and done * _LOGGED_STEPS // total > (done - 1) * _LOGGED_STEPS // total:
                self._console.print(f"{label} {done}/{total}", soft_wrap=True)

        with progress if live else contextlib.nullcontext():
            yield advance

    def results(self, trials: Sequence[Trial], ref_latency: float | None) -> None:
        timed = sorted(((trial.latency, trial) for trial in trials if trial.latency), key=lambda pair: pair[0])
        table = Table(box=None)
        table.add_column("ms", justify="right")
        table.add_column("× best", justify="right")
        table.add_column("configuration", overflow="fold")
        rows = [(latency, _words(trial)) for latency, trial in timed[:_ROWS]]
        for latency, words in [*rows, *([(ref_latency, "ref_prog")] if ref_latency else [])]:
            table.add_row(f"{latency:.4f}", f"{latency / rows[0][0]:.2f}", words)
        counts = Counter(trial.status for trial in trials)
        self._console.print(
            f"{self._title}: {', '.join(f'{n} {status}' for status, n in counts.items())}", soft_wrap=True
        )
        self._console.print(table)
        for status, trial in {trial.status: trial for trial in reversed(trials) if trial.latency is None}.items():
            self._console.print(
                f" {status}, such as {_words(trial)}: {trial.reason.partition(chr(10))[0]}", soft_wrap=True
            )


def _words(trial: Trial) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.config.items())
