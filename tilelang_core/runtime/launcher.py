"""Generates the one Python function that checks a call and launches a plan.

Host time is the cost of a small kernel, so the function is straight-line code with every constant in place.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.plugin.backend import Function, Target
from tilelang_core.plugin.targets import plugin_of
from tilelang_core.runtime import arrays, overlap, tensors, transforms
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.formula import FUNCTIONS, Formula, names_in, python
from tilelang_core.runtime.plan import RESIDENT_BLOCKS, Descriptor, Launch, Plan
from tilelang_core.runtime.signature import Scalar, Size, Source, Tensor
from tilelang_core.runtime.torch_internals import allocator, dispatch_modes, mark_written, matcher
from tilelang_core.runtime.variant import Variant

if TYPE_CHECKING:
    from tilelang_core.runtime.compiled import CompiledKernel

Launcher = Callable[..., Any]
"""Takes the arguments, and whether they are `routed`: torch then knows of the call already."""
_REMEMBERED_DESCRIPTORS = 512
_LARGEST_OFFSET = 1 << 40
_STRANGERS_PER_LESSON = 64
"""Learning what calls look like costs about as much as a call, so where they keep changing it is rare."""


def launcher_source(variant: Variant, target: Target) -> str:
    return _Writer(variant, target, True).source()


def make_launcher(kernel: CompiledKernel, variant: Variant, general: Launcher, looks_for_overlap: bool) -> Launcher:
    """`general` takes the calls that fail the plan's guards."""
    plan, writer = variant.plan, _Writer(variant, kernel.target, looks_for_overlap)
    checker, fixed = Checker(plan.signature, kernel.target), [_is_fixed(tensor) for tensor in writer.required]
    loaded: dict[torch.device, list[Any]] = {}
    strangers = itertools.count()

    def load(arguments: Sequence[Any], device: torch.device, *required: torch.Tensor) -> list[Any]:
        """What to call on the device. Later calls whose tensors are like `required` skip most checks."""
        if device not in loaded:
            checker.kinds(arguments)
            functions = zip(plan.launches, variant.load(device.index or 0), strict=True) if variant.load else ()
            calls: list[Any] = [call for pair in functions for call in _calls(*pair)]
            loaded.setdefault(device, [allocator(device), *(calls or [variant.interpret])])
        if required and next(strangers) % _STRANGERS_PER_LESSON == 0 and not any(map(transforms.intercepts, required)):
            tracked = any(tensor.requires_grad for tensor in required)
            each = [matcher([tensor], [is_fixed]) for tensor, is_fixed in zip(required, fixed, strict=True)]
            namespace["familiar"] = matcher(required, fixed), each, tracked, device, loaded[device]
        return loaded[device]

    declared = (*plan.signature.params, *plan.signature.sizes, *plan.workspaces)
    namespace: dict[str, Any] = {
        **FUNCTIONS,
        **{f"{value.name}_declared": value for value in declared},
        **{str(value.dtype): tensors.torch_dtype(value.dtype) for value in declared if value.dtype != ir.BOOL},
        **{"bool8": torch.bool, "geometry": tensors.geometry, "launches": plan.launches},
        **{"grad_enabled": torch.is_grad_enabled, "dispatch_modes": dispatch_modes},
        **{"forward_ad": forward_ad, "route": functools.partial(transforms.route, kernel)},
        **{"arrays": arrays, "mark_written": mark_written, "check": checker, "load": load, "general": general},
        "overlaps": overlap.Overlaps(kernel, writer.integers),
        "familiar": (_never, [_never] * len(fixed), False, None, None),
    }
    # Under our own path, its frames count as ours and stay out of users' tracebacks.
    exec(compile(writer.source(), f"{__file__} for {plan.signature.label}", "exec"), namespace)
    launcher: Launcher = namespace["launcher"]
    return launcher


def _never(*given: Any) -> bool:
    return False


def _descriptors(launch: Launch) -> list[Descriptor]:
    return [argument for argument in launch.arguments if isinstance(argument, Descriptor)]


def _is_resident(launch: Launch) -> bool:
    return any(RESIDENT_BLOCKS in names_in(extent) for extent in launch.grid)


def _calls(launch: Launch, function: Function) -> Iterator[Callable[..., Any]]:
    """What the launcher calls for one launch, in the order of `_Writer.call_names`."""
    yield function.launch
    if _is_resident(launch):
        if function.resident_blocks is None:
            raise UnsupportedError(f"the plugin cannot say how many blocks of {launch.entry_point.name} run at once")
        yield functools.lru_cache(function.resident_blocks)
    for descriptor in _descriptors(launch):
        if function.describe is None:
            raise UnsupportedError(f"the plugin cannot encode the descriptors of {launch.entry_point.name}")
        describe = functools.partial(function.describe, descriptor.recipe, ir.as_dtype(descriptor.tensor.dtype))
        yield functools.lru_cache(_REMEMBERED_DESCRIPTORS)(describe)


def _is_fixed(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *(tensor.strides or ())))


def _indent(lines: Sequence[str] | Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Writer:
    def __init__(self, variant: Variant, target: Target, looks_for_overlap: bool) -> None:
        self.looks_for_overlap = looks_for_overlap
        self.plan: Plan = variant.plan
        self.signature = signature = variant.plan.signature
        self.interpreted = variant.load is None
        self.takes_tensors = self.interpreted or plugin_of(target).backend.takes_tensors
        self.values = (*signature.params, *signature.sizes, *self.plan.workspaces)
        self.tensors = {value.name: value for value in self.values if isinstance(value, Tensor)}
        self.names = {value.name: value.name for value in self.values if isinstance(value, Scalar)}
        self.names |= {name: name for name, _ in self.plan.derived}
        self.inputs = [param for param in signature.inputs if isinstance(param, Tensor)]
        self.required = [tensor for tensor in self.inputs if not tensor.optional]
        self.scalars = [param for param in signature.inputs if isinstance(param, Scalar)]
        self.integers = [
            each.name for each in (*self.scalars, *signature.sizes) if not ir.as_dtype(each.dtype).is_float
        ]
        self.outputs = [signature.params[position].name for position in signature.outputs]

    def formula(self, formula: Formula, **replaced: str) -> str:
        return python(formula, {**self.names, **replaced})

    def formulas(self, formulas: Sequence[Formula] | None) -> str:
        return "None" if formulas is None else _tuple([self.formula(formula) for formula in formulas])

    def source(self) -> str:
        return "\n".join(["def launcher(arguments, routed=False):", *_indent(self.body())]) + "\n"

    def body(self) -> Iterator[str]:
        yield from self.routing()
        yield from ["try:", *_indent(self.checks())]
        yield "except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:"
        refusal = ["if not arrays.has_arrays(check, arguments):", *_indent(["check.kinds(arguments)", "raise error"])]
        yield from _indent([*refusal, "strange, device = True, None"])
        yield "if strange:"
        yield from _indent(["if device is None:", "    return arrays.call_on_arrays(check, launcher, arguments)"])
        yield f"    calls = load({', '.join(['arguments', 'device', *(tensor.name for tensor in self.required)])})"
        yield f"{_tuple(['allocate', *self.call_names()])} = calls"
        if self.inputs:
            yield from ["try:", *_indent(self.addresses(self.inputs))]
            yield from ["except RuntimeError:", *_indent(["check.memory(arguments)", "raise"])]
        if self.required:
            yield f"if {' or '.join(map(self.is_freed, self.required))}:"
            yield "    check.memory(arguments)"
        written = [name for name in self.signature.written if name in self.tensors]
        marking = [f"mark_written({_tuple(written)})"] if written else []
        if self.looks_for_overlap:
            yield from self.overlap(marking)
        yield from (f"{name} = {self.formula(formula)}" for name, formula in self.plan.derived)
        allocated = [*self.outputs, *(workspace.name for workspace in self.plan.workspaces)]
        yield from self.allocations(allocated)
        yield from self.addresses([self.tensors[name] for name in allocated])
        yield from [*self.guards(), *marking]
        for number, launch in enumerate(self.plan.launches):
            yield from self.launch(number, launch)
        if self.interpreted:
            yield f"interpret({', '.join(f'{name}={name}' for name in (*self.tensors, *self.names))})"
        yield f"return {self.outputs[0]}" if len(self.outputs) == 1 else f"return [{', '.join(self.outputs)}]"

    def routing(self) -> Iterator[str]:
        """One guard tells that the tensors, and most of torch's state, are as in an earlier plain call."""
        names = [tensor.name for tensor in self.required]
        yield "matches, each, tracked, device, calls = familiar"
        yield "try:"
        yield f"    {_tuple([param.name for param in self.signature.inputs])} = arguments"
        # The guard ends the process at a nested tensor, and says no to one tensor given twice.
        nested, matching = "".join(f"{name}.is_nested or " for name in names), f"matches({', '.join(names)})"
        if len(names) > 1:
            matching += " or " + " and ".join(f"each[{position}]({name})" for position, name in enumerate(names))
        yield f"    strange = {nested}not ({matching})"
        yield "except (AttributeError, ValueError, RuntimeError):"
        yield from _indent(["check.count(arguments)", "strange = True"])
        doubts = ["strange", "dispatch_modes()", "forward_ad._current_level >= 0", "tracked and grad_enabled()"]
        for param in self.scalars:  # A tensor given for one of these may require grad.
            if param.dtype == ir.HANDLE or ir.as_dtype(param.dtype).is_float:
                doubts.append(f"type({param.name}) is not float and type({param.name}) is not int")
        yield f"if ({' or '.join(doubts)}) and not routed and (detour := route(arguments)):"
        yield "    return detour()"

    def call_names(self) -> list[str]:
        names = []
        for number, launch in enumerate(() if self.interpreted else self.plan.launches):
            names += [f"launch{number}", *[f"resident{number}"] * _is_resident(launch)]
            names += [f"describe{number}_map{position}" for position in range(len(_descriptors(launch)))]
        return names or ["interpret"]

    def checks(self) -> Iterator[str]:
        yield "if strange:"
        yield (
            f"    device = {self.required[0].name}.device" if self.required else "    device = check.device(arguments)"
        )
        for param in self.scalars:
            yield from self.scalar(param)
        for size in self.signature.sizes:
            yield from self.size(size)
        if self.required:
            yield "if strange:"
            for tensor in self.required:
                yield from _indent(self.tensor(tensor, is_familiar=False))
        if dynamic := [tensor for tensor in self.required if not _is_fixed(tensor)]:
            yield "else:"
            for tensor in dynamic:
                yield from _indent(self.tensor(tensor, is_familiar=True))
        for tensor in self.inputs:
            if tensor.optional:
                yield from self.tensor(tensor, is_familiar=False)

    def scalar(self, param: Scalar) -> Iterator[str]:
        name, dtype = param.name, ir.as_dtype(param.dtype)
        if dtype == ir.HANDLE:
            yield f"{name} = check.pointer({name}_declared, {name}, device)"
        elif dtype.is_integer or (dtype in (ir.FLOAT32, ir.FLOAT64) and not self.interpreted):
            kind = "float" if dtype.is_float else "int"
            yield f"if type({name}) is not {kind} or not {dtype.lowest!r} <= {name} <= {dtype.largest!r}:"
            yield f"    {name} = check.scalar({name}_declared, {name})"
        else:
            yield f"{name} = check.scalar({name}_declared, {name})"

    def size(self, size: Size) -> Iterator[str]:
        choices = [self.reading(size.name, source) for source in size.sources]
        # A stride along an extent of 1 is arbitrary, so it counts only when nothing else can tell.
        choices += [self.reading(size.name, source, strict=False) for source in size.sources if source.of == "stride"]
        value = "0"
        for conditions, reading in reversed(choices):
            value = f"{reading} if {' and '.join(conditions)} else {value}" if conditions else reading
        yield f"{size.name} = {value}"
        yield f"if {size.name} > {ir.as_dtype(size.dtype).largest}:"
        yield f"    check.oversize({size.name}_declared, {size.name})"

    def reading(self, name: str, source: Source, strict: bool = True) -> tuple[list[str], str]:
        """When a source can tell a size, and what it then says."""
        tensor = self.tensors[source.tensor]
        conditions = [f"{tensor.name} is not None"] * tensor.optional
        if tensors.is_packed(tensor.dtype):
            found = f"geometry({tensor.name}, {tensor.dtype!r})[{int(source.of == 'stride')}][{source.axis}]"
        else:
            found = f"{tensor.name}.{'shape' if source.of == 'shape' else 'stride()'}[{source.axis}]"
        if source.of == "stride" and strict:
            conditions.append(f"{tensor.name}.shape[{source.axis}] > 1 and {tensor.name}.numel()")
        if source.formula == name:
            return conditions, found
        at_zero, at_one = (self.formula(source.formula, **{name: value}) for value in "01")
        return [*conditions, f"{at_one} != {at_zero}"], f"max(0, ({found} - {at_zero}) // ({at_one} - {at_zero}))"

    def dtype(self, tensor: Tensor) -> str:
        return "bool8" if tensor.dtype == ir.BOOL else tensor.dtype

    def tensor(self, tensor: Tensor, is_familiar: bool) -> Iterator[str]:
        name, shape, strides = tensor.name, self.formulas(tensor.shape), self.formulas(tensor.strides)
        doubts = [
            f"{name}.shape != {shape}",
            f"not {name}.is_contiguous()" if tensor.strides is None else f"{name}.stride() != {strides}",
        ]
        if not is_familiar:
            doubts = [f"{name}.dtype is not {self.dtype(tensor)}", *doubts, f"{name}.is_neg()"]
            if tensor not in self.required[:1]:
                doubts.append(f"{name}.device != device")
        doubt = "True" if tensors.is_packed(tensor.dtype) else " or ".join(doubts)
        yield f"if {name} is not None and ({doubt}):" if tensor.optional else f"if {doubt}:"
        yield f"    check.tensor({name}_declared, {name}, device, {shape}, {strides})"

    def allocations(self, names: Sequence[str]) -> Iterator[str]:
        sizes = {size.name for size in self.signature.sizes}
        for tensor in (self.tensors[name] for name in names):
            shape = self.formulas(tensor.shape)
            never_negative = all(isinstance(n, int) or (isinstance(n, str) and n in sizes) for n in tensor.shape)
            if never_negative and tensor.strides is None and not tensors.is_packed(tensor.dtype):
                extents = [str(max(n, 1)) if isinstance(n, int) else f"({n} or 1)" for n in tensor.shape]
                strides = _tuple([" * ".join(extents[axis + 1 :]) or "1" for axis in range(len(extents))])
                yield f"{tensor.name} = allocate({shape}, {strides}, {self.dtype(tensor)})"
            else:
                strides = self.formulas(tensor.strides)
                yield f"{tensor.name} = check.allocate({tensor.name}_declared, device, {shape}, {strides})"

    def addresses(self, declared: Sequence[Tensor]) -> Iterator[str]:
        for tensor in declared:
            name = tensor.name
            yield f"{name}_address = " + f"0 if {name} is None else " * tensor.optional + f"{name}.data_ptr()"

    def is_freed(self, tensor: Tensor) -> str:
        """Once its storage is freed, a view's address is just its offset. Most addresses are too high to be one."""
        name = tensor.name
        return f"{name}_address < {_LARGEST_OFFSET} and {name}_address <= {name}.storage_offset() * {name}.itemsize"

    def reach(self, tensor: Tensor) -> str:
        """The bytes from its first element to the end of its last. Python folds what is constant."""
        shape, bits = [self.formula(extent) for extent in tensor.shape], ir.as_dtype(tensor.dtype).bits
        if tensor.strides is None:
            elements = " * ".join(shape) or "1"
        else:
            steps = (f" + ({n} - 1) * {self.formula(step)}" for n, step in zip(shape, tensor.strides, strict=True))
            elements = f"(1{''.join(steps)})"
        return f"({bits // 8} * {elements})" if bits >= 8 else f"(({elements} + 1) // 2)"

    def repeats(self, tensor: Tensor) -> Iterator[str]:
        """Tests that all fail if each dimension steps over the whole of the next."""
        axes = [axis for axis in zip(tensor.shape, tensor.strides or (), strict=False) if axis[0] != 1]
        axes.sort(key=lambda axis: axis[1] == 1)  # The innermost is the last, unless another has the stride 1.
        least: Formula = 1
        for extent, stride in reversed(axes):
            if stride != least:
                yield f"{self.formula(stride)} < {self.formula(least)}"
            least = extent if stride == 1 else ["mul", extent, stride]

    def overlap(self, marking: Sequence[str]) -> Iterator[str]:
        pairs = overlap.suspects(self.signature)
        reaches = {tensor.name: self.reach(tensor) for pair in pairs for tensor in pair}
        for name in reaches:
            if not _is_fixed(self.tensors[name]):
                yield f"{name}_reach = {reaches[name]}"
                reaches[name] = f"{name}_reach"
        gaps = [f"{a.name}_address - {b.name}_address" for a, b in pairs]
        meets = [f"-{reaches[a.name]} < {gap} < {reaches[b.name]}" for gap, (a, b) in zip(gaps, pairs, strict=True)]
        written = [tensor for tensor in self.required if tensor.name in self.signature.written]
        if doubts := [*meets, *(test for tensor in written for test in self.repeats(tensor))]:
            formulas = [formula for tensor in self.required for formula in (*tensor.shape, *(tensor.strides or ()))]
            sizes = sorted({name for formula in formulas for name in names_in(formula)})
            layout = _tuple([*(f"{gap} if {test} else None" for gap, test in zip(gaps, meets, strict=True)), *sizes])
            yield f"if {' or '.join(doubts)}:"
            yield f"    if merged := overlaps(arguments, {layout}, {_tuple(self.integers)}):"
            yield from _indent(_indent([*marking, "return merged(arguments)"]))

    def guards(self) -> Iterator[str]:
        alike: dict[int, list[str]] = {}
        for name, alignment in self.plan.aligned.items():
            alike.setdefault(alignment, []).append(f"{name}_address")
        # Python divides a number as large as an address slowly.
        failures = [
            f"({' | '.join(names)}) & {size - 1}"
            if size.bit_count() == 1
            else " or ".join(f"{name} % {size}" for name in names)
            for size, names in alike.items()
        ]
        failures += [f"not {self.formula(condition)}" for condition in self.plan.conditions]
        if failures:
            yield f"if {' or '.join(failures)}:"
            yield "    return general(arguments)"

    def launch(self, number: int, launch: Launch) -> Iterator[str]:
        shared = self.formula(launch.shared_bytes)
        resident = "1" if self.interpreted else f"resident{number}({shared})"
        grid = [self.formula(extent, **{RESIDENT_BLOCKS: resident}) for extent in launch.grid]
        if not isinstance(launch.shared_bytes, int):
            yield f"if {shared} > {launch.max_shared_bytes}:"
            yield f"    check.overflow(launches[{number}], (), {shared})"
        empty, excess = [], []
        for axis, (extent, limit) in enumerate(zip(launch.grid, launch.max_grid, strict=True)):
            if not (isinstance(extent, int) and 0 < extent <= limit):
                yield f"{'xyz'[axis]} = {grid[axis]}"
                grid[axis] = "xyz"[axis]
                empty.append(f"{grid[axis]} > 0")
                excess.append(f"{grid[axis]} > {limit}")
        body = [f"if {' or '.join(excess)}:", f"    check.overflow(launches[{number}], {_tuple(grid)}, 0)"]
        body = body if excess else []
        if not self.interpreted:
            body.append(f"launch{number}({', '.join([*grid, shared, *self.arguments(number, launch)])})")
        yield from [f"if {' and '.join(empty)}:", *_indent(body)] if empty else body

    def arguments(self, number: int, launch: Launch) -> Iterator[str]:
        described = 0
        for argument in launch.arguments:
            if isinstance(argument, Descriptor):
                view = argument.tensor
                geometry = f"{self.formulas(view.shape)}, {self.formulas(view.strides)}"
                yield f"describe{number}_map{described}({view.name}_address, {geometry})"
                described += 1
            else:
                yield f"{argument}_address" if argument in self.tensors and not self.takes_tensors else argument
