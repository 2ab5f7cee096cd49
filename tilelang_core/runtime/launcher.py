"""Generates the one Python function that checks a call and launches a plan.

Host time is the cost of a small kernel, so the function is straight-line code with every constant in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.plugin.backend import Function, Target
from tilelang_core.plugin.targets import plugin_of
from tilelang_core.runtime import arrays, tensors
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.formula import FUNCTIONS, Formula, names_in, python
from tilelang_core.runtime.plan import RESIDENT_BLOCKS, Descriptor, Launch, Plan
from tilelang_core.runtime.signature import Scalar, Signature, Size, Source, Tensor
from tilelang_core.runtime.variant import Variant

Launcher = Callable[[Sequence[Any]], Any]
_REMEMBERED_DESCRIPTORS = 512


def launcher_source(variant: Variant, target: Target) -> str:
    return "\n".join(_Writer(variant, target).function()) + "\n"


def make_launcher(variant: Variant, target: Target, general: Launcher) -> Launcher:
    """`general` takes the calls that fail the plan's guards."""
    plan = variant.plan
    checker = Checker(plan.signature, target)
    loaded: dict[torch.device, list[Any]] = {}

    def load(arguments: Sequence[Any], device: torch.device) -> list[Any]:
        checker.kinds(arguments)
        if fixed := _fixed_tensors(plan.signature):
            pairs = zip(plan.signature.inputs, arguments, strict=True)
            checker.are_familiar = tensors.matcher([given for param, given in pairs if param in fixed])
        functions = zip(plan.launches, variant.load(device.index or 0), strict=True) if variant.load else ()
        return loaded.setdefault(device, [call for pair in functions for call in _calls(*pair)] or [variant.interpret])

    return _define(launcher_source(variant, target), plan, check=checker, loaded=loaded, load=load, general=general)


def make_dry_run(variant: Variant, target: Target) -> Launcher:
    """A function that checks a call and allocates its outputs, but launches nothing. Sizes may be symbolic."""
    source = "\n".join(_Writer(variant, target).dry_run())
    return _define(source, variant.plan, check=Checker(variant.plan.signature, target))


def _define(source: str, plan: Plan, **names: Any) -> Launcher:
    declared = (*plan.signature.params, *plan.signature.sizes, *plan.workspaces)
    namespace = {
        **FUNCTIONS,
        **{f"{value.name}_declared": value for value in declared},
        **{str(value.dtype): tensors.torch_dtype(value.dtype) for value in declared if value.dtype != ir.BOOL},
        **{"bool8": torch.bool, "empty": torch.empty, "geometry": tensors.geometry, "launches": plan.launches},
        **{"grad_enabled": torch.is_grad_enabled, "in_jit_trace": torch._C._is_tracing},
        **{"arrays": arrays, "mark_written": tensors.mark_written, **names},
    }
    # Under our own path, its frames count as ours and stay out of users' tracebacks.
    exec(compile(source, f"{__file__} for {plan.signature.label}", "exec"), namespace)
    launcher: Launcher = namespace["launcher"]
    return launcher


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


def _fixed_tensors(signature: Signature) -> list[Tensor]:
    """The required inputs, if none has a run-time size. Tensors like those of one good call then need no checks."""
    required = [param for param in signature.inputs if isinstance(param, Tensor) and not param.optional]
    sizes = [size for tensor in required for size in (*tensor.shape, *(tensor.strides or ()))]
    return required if all(isinstance(size, int) for size in sizes) else []


def _has_several(tensor: Tensor) -> bool:
    return any(isinstance(extent, int) and extent > 1 for extent in tensor.shape)


def _indent(lines: Sequence[str] | Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Writer:
    def __init__(self, variant: Variant, target: Target) -> None:
        self.plan: Plan = variant.plan
        self.signature = signature = variant.plan.signature
        self.interpreted = variant.load is None
        self.takes_tensors = self.interpreted or plugin_of(target).backend.takes_tensors
        self.values = (*signature.params, *signature.sizes, *self.plan.workspaces)
        self.tensors = {value.name: value for value in self.values if isinstance(value, Tensor)}
        self.names = {value.name: value.name for value in self.values if isinstance(value, Scalar)}
        self.inputs = [param for param in signature.inputs if isinstance(param, Tensor)]
        self.outputs = [signature.params[position].name for position in signature.outputs]

    def formula(self, formula: Formula, **replaced: str) -> str:
        return python(formula, {**self.names, **replaced})

    def formulas(self, formulas: Sequence[Formula] | None) -> str:
        return "None" if formulas is None else _tuple([self.formula(formula) for formula in formulas])

    def function(self) -> Iterator[str]:
        yield "def launcher(arguments):"
        yield from _indent(["if in_jit_trace():", "    check.untraceable()"])
        yield from _indent(["try:", *_indent(self.checks())])
        yield "    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:"
        refusal = ["if not arrays.has_arrays(check, arguments):", *_indent(["check.kinds(arguments)", "raise error"])]
        yield from _indent(_indent([*refusal, "device = None"]))
        yield from _indent(["if device is None:", "    return arrays.call_on_arrays(check, launcher, arguments)"])
        yield f"    {_tuple(self.call_names())} = loaded.get(device) or load(arguments, device)"
        yield from _indent(self.allocations([*self.outputs, *(workspace.name for workspace in self.plan.workspaces)]))
        yield from _indent([*self.addresses(), *self.guards(), *self.gradients()])
        if written := [name for name in self.signature.written if name in self.tensors]:
            yield f"    mark_written({_tuple(written)})"
        for number, launch in enumerate(self.plan.launches):
            yield from _indent(self.launch(number, launch))
        if self.interpreted:
            yield f"    interpret({', '.join(f'{value.name}={value.name}' for value in self.values)})"
        yield f"    return {self.outputs[0]}" if len(self.outputs) == 1 else f"    return [{', '.join(self.outputs)}]"

    def dry_run(self) -> Iterator[str]:
        yield "def launcher(arguments):"
        yield from _indent(["check.kinds(arguments)", *self.checks(dry=True), *self.allocations(self.outputs)])
        yield f"    return [{', '.join(self.outputs)}]"

    def call_names(self) -> list[str]:
        names = []
        for number, launch in enumerate(() if self.interpreted else self.plan.launches):
            names += [f"launch{number}", *[f"resident{number}"] * _is_resident(launch)]
            names += [f"describe{number}_map{position}" for position in range(len(_descriptors(launch)))]
        return names or ["interpret"]

    def checks(self, dry: bool = False) -> Iterator[str]:
        yield f"{_tuple([param.name for param in self.signature.inputs])} = arguments"
        first = next((tensor for tensor in self.inputs if not tensor.optional), None)
        yield f"device = {first.name}.device" if first else "device = check.device(arguments)"
        for param in self.signature.inputs:
            if not dry and isinstance(param, Scalar):
                yield from self.scalar(param)
        for size in self.signature.sizes:
            yield from self.size(size)
        fixed = [] if dry else _fixed_tensors(self.signature)
        if fixed:
            # Torch's guard ends the process at a nested tensor.
            nested = "".join(f"{tensor.name}.is_nested or " for tensor in fixed)
            yield f"if {nested}not check.are_familiar({', '.join(tensor.name for tensor in fixed)}):"
        for tensor in [*fixed, *(tensor for tensor in self.inputs if tensor not in fixed)]:
            lines = self.tensor(tensor, gave_device=tensor is first)
            yield from _indent(lines) if tensor in fixed else lines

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

    def tensor(self, tensor: Tensor, gave_device: bool) -> Iterator[str]:
        name, shape, strides = tensor.name, self.formulas(tensor.shape), self.formulas(tensor.strides)
        doubts = [
            f"{name}.dtype is not {self.dtype(tensor)}",
            f"{name}.shape != {shape}",
            f"not {name}.is_contiguous()" if tensor.strides is None else f"{name}.stride() != {strides}",
            *[f"{name}.device != device"] * (not gave_device),
            # Torch negates only the imaginary part of a conjugate lazily, which is dense only as a single element.
            *[f"{name}.is_neg()"] * (tensor.strides is not None or not _has_several(tensor)),
        ]
        doubt = "True" if tensors.is_packed(tensor.dtype) else " or ".join(doubts)
        yield f"if {name} is not None and ({doubt}):" if tensor.optional else f"if {doubt}:"
        yield f"    check.tensor({name}_declared, {name}, device, {shape}, {strides})"

    def allocations(self, names: Sequence[str]) -> Iterator[str]:
        sizes = {size.name for size in self.signature.sizes}
        for tensor in (self.tensors[name] for name in names):
            shape = self.formulas(tensor.shape)
            never_negative = all(isinstance(n, int) or (isinstance(n, str) and n in sizes) for n in tensor.shape)
            if never_negative and tensor.strides is None and not tensors.is_packed(tensor.dtype):
                yield f"{tensor.name} = empty({shape}, dtype={self.dtype(tensor)}, device=device)"
            else:
                strides = self.formulas(tensor.strides)
                yield f"{tensor.name} = check.allocate({tensor.name}_declared, device, {shape}, {strides})"

    def addresses(self) -> Iterator[str]:
        for name, tensor in self.tensors.items():
            yield f"{name}_address = " + f"0 if {name} is None else " * tensor.optional + f"{name}.data_ptr()"
        if used := [f"{tensor.name}_address" for tensor in self.inputs if not tensor.optional]:
            yield f"if not ({' and '.join(used)}):"
            yield "    check.memory(arguments)"

    def gradients(self) -> Iterator[str]:
        floats = {name for name, tensor in self.tensors.items() if ir.as_dtype(tensor.dtype).is_float}
        sources = [tensor.name for tensor in self.inputs if tensor.name in floats and not tensor.optional]
        if sources and floats.intersection([*self.outputs, *self.signature.written]):
            yield f"if grad_enabled() and ({' or '.join(f'{name}.requires_grad' for name in sources)}):"
            yield "    check.gradients(arguments)"

    def guards(self) -> Iterator[str]:
        failures = [f"{name}_address % {alignment}" for name, alignment in self.plan.aligned.items()]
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
