"""What a user can ask of a search."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from tilelang_core.errors import ArgumentError
from tilelang_core.language.diagnostics import closest
from tilelang_core.runtime.supply import KernelParam, TensorSupplyType

Config = dict[str, Any]
given_inputs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("autotune_inputs", default=None)


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    """`warmup` and `rep` are milliseconds, and `timeout` is seconds for checking and timing one configuration.

    With `early_stop`, a configuration whose first calls take `early_stop_factor` times the best is timed no further.
    Inputs are always reused between trials, so `cache_input_tensors` has no effect.
    """

    search: Literal["promising", "all", "first"] = "promising"
    """Which configurations are timed: those that the cost model leaves a chance, every one, or none."""
    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"
    executor: Executor | None = None
    """Gets a job for each configuration, to compile, check and time wherever it likes."""
    num_workers: int | None = None
    """How many processes compile at once when there is no executor; by default one a core, up to 16."""
    isolate: bool = True
    """Run trials in child processes. Without that, one that crashes or hangs the device ends the search."""
    progress: bool = True
    """Show progress, and then a table of the best, on standard error."""

    def __post_init__(self) -> None:
        if self.search not in ("promising", "all", "first"):
            raise ArgumentError(f"search must be 'promising', 'all' or 'first', but is {self.search!r}")
        if self.executor is not None and not isinstance(self.executor, Executor):
            fix = "for a dask.distributed client, pass client.get_executor()"
            raise ArgumentError(f"executor must be a concurrent.futures.Executor, but is {self.executor!r}", fix=fix)
        for name, value in (("timeout", self.timeout), ("num_workers", self.num_workers)):
            if value is not None and not value > 0:
                raise ArgumentError(f"{name} must be positive, but is {value!r}")

    def changed(self, keywords: Mapping[str, Any]) -> TrialSettings:
        known = [field.name for field in fields(self)]
        for name in keywords.keys() - known:
            guess = closest(name, known)
            raise ArgumentError(f"the autotuner has no keyword {name!r}", fix=guess and f"did you mean {guess!r}?")
        return replace(self, **keywords)

    @property
    def checks(self) -> bool:
        return self.ref_prog is not None and not self.skip_check


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Searches inside this block run on these arguments, given one by one or as a list. They are left unchanged."""
    token = given_inputs.set(
        list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)
    )
    try:
        yield
    finally:
        given_inputs.reset(token)
