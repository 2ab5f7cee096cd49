"""Calls in which a written tensor shares memory with another argument, or with itself.

A launcher compares ranges of addresses, and comes here when two meet. If elements really do, the call goes to a kernel
in which those tensors are one. A kernel from a bundle gets copies of its inputs instead, where that means the same.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
import torch

from tilelang_core import forks, ir
from tilelang_core.errors import ArgumentError
from tilelang_core.plugin.targets import REFERENCE
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.runtime.overlap_races import Races
from tilelang_core.runtime.signature import Signature, Tensor, name_all
from tilelang_core.transforms.merge_tensors import Group, Member, merge_tensors

if TYPE_CHECKING:
    from tilelang_core.runtime.compiled import CompiledKernel

Launch = Callable[[Sequence[Any]], Any]
_REMEMBERED = 1024
_MOST_WORK = 10_000
"""Whether two strided tensors share an element is a hard question in general. Where it takes longer, we say yes."""


def suspects(signature: Signature) -> list[tuple[Tensor, Tensor]]:
    """The pairs of inputs whose overlap would matter."""
    used = [param for param in signature.inputs if isinstance(param, Tensor) and not param.optional]
    return [(a, b) for a, b in itertools.combinations(used, 2) if {a.name, b.name} & {*signature.written}]


class _Place(NamedTuple):
    """Where an argument lies in its group."""

    position: int
    start: int
    end: int
    repeats: bool


class _Verdict(NamedTuple):
    check: Callable[[tuple[int, ...]], None] | None = None
    launch: Launch | None = None


class Overlaps:
    def __init__(self, kernel: CompiledKernel, numbers: Sequence[str]) -> None:
        """`numbers` names the sizes and integer scalars whose values each call gives."""
        self._kernel, self._numbers, self._inputs = kernel, numbers, kernel._signature.inputs
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._merged: dict[tuple[Group, ...], JITKernel] = {}
        self._building = threading.Lock()

    def __call__(self, arguments: Sequence[Any], layout: Hashable, numbers: tuple[int, ...]) -> Launch | None:
        """What to launch instead, if anything. Calls of one `layout` have their tensors placed alike."""
        verdict = self._verdicts.get(layout)
        if verdict is None:
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts = {}
            verdict = self._verdicts[layout] = self._judge(arguments, numbers)
        if verdict.check:
            verdict.check(numbers)
        return verdict.launch

    def _judge(self, arguments: Sequence[Any], numbers: tuple[int, ...]) -> _Verdict:
        kernel, groups = self._kernel, self._groups(arguments)
        if not groups:
            return _Verdict()
        if not isinstance(kernel, JITKernel):
            return _Verdict(launch=self._on_copies(groups))
        program = kernel.prim_func
        declared = {name: value for value, name in name_all([*program.params, *program.sizes]).items()}
        buffers = [declared[param.name] for param in self._inputs]
        check = self._race_check(kernel, groups, buffers, [declared[name] for name in self._numbers])
        if check:
            check(numbers)  # before anything is compiled
        # The interpreter that defines the language assumes nothing about its arguments.
        return _Verdict(check, None if kernel.target == REFERENCE else self._launcher(kernel, groups, buffers))

    def _on_copies(self, groups: list[list[_Place]]) -> Launch:
        """An exported kernel cannot compile a variant, but may be known to give the same results on copies."""
        kernel, copied = self._kernel, []
        for places in groups:
            staying = [place for place in places if self._inputs[place.position].name not in kernel._copyable]
            if len(staying) > 1 or any(place.repeats for place in staying):
                first, *others = (self._inputs[place.position].label for place in staying)
                raise ArgumentError(
                    f"{kernel._signature.label}: {first} overlaps {' and '.join(others) or 'itself'}, "
                    "and an exported kernel has no variant for that",
                    fix="pass tensors that share no memory, or compile the kernel here",
                )
            copied += [place.position for place in places if place not in staying]
        return lambda arguments: kernel._launch(
            [_copy_of(given) if position in copied else given for position, given in enumerate(arguments)], True
        )

    def _groups(self, arguments: Sequence[Any]) -> list[list[_Place]]:
        signature = self._kernel._signature
        positions = {param.name: position for position, param in enumerate(self._inputs)}
        written = (positions[name] for name in signature.written)
        repeating = {at for at in written if isinstance(self._inputs[at], Tensor) and may_repeat(arguments[at])}
        group_of = {position: frozenset([position]) for position in repeating}
        for pair in suspects(signature):
            one, other = (positions[param.name] for param in pair)
            if share_elements(arguments[one], arguments[other]):
                joined = frozenset({one, other, *group_of.get(one, ()), *group_of.get(other, ())})
                group_of.update(dict.fromkeys(joined, joined))

        groups = []
        for members in sorted(map(sorted, set(group_of.values()))):
            width = max(arguments[at].element_size() for at in members)
            first = min(arguments[at].data_ptr() for at in members) // width * width
            starts = {at: arguments[at].data_ptr() - first for at in members}
            groups.append([_Place(at, to, to + _reach(arguments[at]), at in repeating) for at, to in starts.items()])
        return groups

    def _race_check(
        self, kernel: JITKernel, groups: list[list[_Place]], buffers: list[Any], variables: list[ir.Var]
    ) -> Callable[[tuple[int, ...]], None] | None:
        searches = []
        for places in groups if kernel._options.check_races else ():
            starts = {buffers[place.position]: place.start for place in places}
            repeating = [buffers[place.position] for place in places if place.repeats]
            searches.append(Races(kernel.prim_func, starts, repeating))
        if not any(search.variables for search in searches):
            return None
        deciding = [at for at, var in enumerate(variables) if any(var in search.variables for search in searches)]

        @functools.lru_cache(_REMEMBERED)
        def check(*values: int) -> None:
            for search in searches:
                if race := search.find({variables[at]: value for at, value in zip(deciding, values, strict=True)}):
                    fix = f"pass {race.reader}.clone()" if race.reader else "give each result memory of its own"
                    raise ArgumentError(f"{kernel._signature.label}: {race.cause}", race.span, fix)

        return lambda numbers: check(*[numbers[at] for at in deciding])

    def _launcher(self, kernel: JITKernel, groups: list[list[_Place]], buffers: list[Any]) -> Launch:
        forms, additions = [], []
        for places in groups:
            members = tuple(Member.at(place.start, buffers[place.position], place.repeats) for place in places)
            end = max(place.end for place in places)
            # Its elements must be the narrowest: the compiler asks it whether indices fit 32 bits.
            narrowest = min(member.tensor.dtype.bits for member in members)
            covers = (
                member.tensor
                for member, place in zip(members, places, strict=True)
                if (place.start, place.end, member.tensor.dtype.bits) == (0, end, narrowest)
            )
            forms.append(Group(members, next(covers, None)))
            pairs = zip(members, places, strict=True)
            offsets = [place.start * 8 // (tensor.dtype.bits * unit) for (tensor, _, unit), place in pairs if unit]
            additions.append((None if forms[-1].cover else places, offsets))
        with forks.delayed(), self._building:
            if tuple(forms) not in self._merged:
                self._merged[tuple(forms)] = _compile_merged(kernel, forms)
        merged = self._merged[tuple(forms)]

        def launch(arguments: Sequence[Any]) -> Any:
            given = list(arguments)
            for places, offsets in additions:
                if places:
                    given.append(self._row_of_bytes(arguments, places))
                given += offsets
            results = merged._launch(given, True)
            kernel.simulation = merged.simulation
            return results

        return launch

    def _row_of_bytes(self, arguments: Sequence[Any], places: list[_Place]) -> torch.Tensor:
        some = arguments[places[0].position]
        address, size = some.data_ptr() - places[0].start, max(place.end for place in places)
        for place in places:
            storage = arguments[place.position].untyped_storage()
            if 0 <= (offset := address - storage.data_ptr()) <= storage.nbytes() - size:
                return torch.empty(0, dtype=torch.uint8, device=some.device).set_(storage, offset, (size,), (1,))
        if some.is_cpu:  # Each tensor that is made from a NumPy array has a storage of its own.
            return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        labels = " and ".join(self._inputs[place.position].label for place in places)
        cause = f"{self._kernel._signature.label}: {labels} overlap, but are not views of one tensor"
        raise ArgumentError(cause, fix="import the memory into torch once, and slice that")


def _compile_merged(kernel: JITKernel, groups: Sequence[Group]) -> JITKernel:
    merged = object.__new__(JITKernel)
    merged._takes_overlap, merged._instrument = True, kernel._instrument
    merged._start(merge_tensors(kernel.prim_func, groups), kernel.target, kernel._options, None, kernel._warned)
    return merged


def _reach(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, and only as much of the storage as they span."""
    spanned = tensor.detach().as_strided((_reach(tensor) // tensor.element_size(),), (1,))
    return spanned.clone().as_strided(tensor.shape, tensor.stride())


def may_repeat(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (extent - 1) * stride
    return False


def share_elements(*tensors: torch.Tensor, address: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr) -> bool:
    """NumPy looks only at the arrays' addresses, so these may be a device's."""
    arrays = []
    for tensor in tensors:
        if not tensor.numel():
            return False
        width = tensor.element_size()
        layout = {
            "shape": tuple(map(int, tensor.shape)),
            "strides": tuple(int(each) * width for each in tensor.stride()),
        }
        interface = {"version": 3, "data": (address(tensor), True), "typestr": f"|V{width}", **layout}
        arrays.append(numpy.asarray(types.SimpleNamespace(__array_interface__=interface)))
    try:
        return numpy.shares_memory(arrays[0], arrays[1], max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except numpy.exceptions.TooHardError:
        return True
