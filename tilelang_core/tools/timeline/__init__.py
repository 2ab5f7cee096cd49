"""`kernel.timeline()`: runs a kernel with probes, and shows where each warp's time went."""

from __future__ import annotations

import dataclasses
import json
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilelang_core.errors import ArgumentError, UnsupportedError
from tilelang_core.passes.lower.probes import Probes
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.files import write_whole
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.tools.timeline import perfetto, text
from tilelang_core.tools.timeline.slices import Track, tracks_of

_MOST_WORDS = 2**31 - 1
_instrumented: weakref.WeakKeyDictionary[JITKernel, dict[tuple[range, int], tuple[JITKernel, Probes]]]
_instrumented = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, repr=False)
class Timeline:
    """What the recorded warps did during one call. As text, it is each role's time by line."""

    results: Any
    """What the call returned."""
    _tracks: list[Track]
    _is_simulated: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON trace that Perfetto opens."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(Path(path), json.dumps(perfetto.trace_of(self._tracks)).encode())

    def __repr__(self) -> str:
        return text.summary(self._tracks, self._is_simulated)


def record(kernel: JITKernel, arguments: Sequence[Any], blocks: int | range, events: int) -> Timeline:
    chosen = range(blocks) if isinstance(blocks, int) else blocks
    if not isinstance(chosen, range) or not chosen or chosen.start < 0 or chosen.step < 0:
        raise ArgumentError(f"blocks must be a positive number or a rising range of blocks, but is {blocks!r}")
    if not isinstance(events, int) or events < 2:
        raise ArgumentError(f"events must be a number of at least 2, but is {events!r}")
    known = _instrumented.setdefault(kernel, {})
    if (chosen, events) not in known:
        known[chosen, events] = _with_probes(kernel, chosen, events)
    probed, probes = known[chosen, events]

    arguments = arguments or kernel.get_profiler()._get_inputs()
    checker = Checker(kernel._signature, kernel.target)
    checker.count(arguments)
    tensors = (given for given in arguments if isinstance(given, torch.Tensor))
    device = next((tensor.device for tensor in tensors), None) or checker.device(arguments)
    records = torch.zeros(probes.shape, dtype=torch.int64, device=device)
    with torch.no_grad():
        results = probed(*arguments, records.view(-1).view(torch.uint64))
    tracks = tracks_of(records.cpu().numpy().view("uint64"), probes)
    if not tracks:
        raise ArgumentError(f"{kernel._signature.label} ran no block in {chosen}", fix="choose earlier blocks")
    return Timeline(results, tracks, kernel.target.simulated)


def _with_probes(kernel: JITKernel, blocks: range, events: int) -> tuple[JITKernel, Probes]:
    program, target = kernel.prim_func, kernel.target
    if target == REFERENCE:
        raise UnsupportedError("`reference` has no warps to show", fix="take the timeline on a device, or under `sim:`")
    chip = plugin_of(target).require("tilelang_chip", target=target, options=kernel._options)
    probes = Probes(program, chip, len(kernel._variant.plan.launches), blocks, events)
    if probes.records.dims[0] > _MOST_WORDS:
        raise ArgumentError(f"{events} events of {len(blocks)} blocks are too many", fix="record fewer of either")
    probed = object.__new__(JITKernel)
    probed._instrument = probes.instrument
    program = dataclasses.replace(program, params=(*program.params, probes.records))
    probed._start(program, target, kernel._options, None, set(kernel._warned))
    return probed, probes
