"""One way to run a program: lowered and built, read from the cache, or interpreted."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilelang_core import ir
from tilelang_core.emit import lines
from tilelang_core.errors import CompilerBug, KernelError, Span, TargetError
from tilelang_core.language.missing import no_reference_headers
from tilelang_core.passes.result import Lowered
from tilelang_core.plugin.backend import Binary, Function, Target
from tilelang_core.plugin.chip import Chip, Model
from tilelang_core.plugin.discovery import Plugin
from tilelang_core.plugin.options import Options
from tilelang_core.plugin.targets import plugin_of
from tilelang_core.report import Remark
from tilelang_core.runtime import cache, source_edits
from tilelang_core.runtime.plan import Plan, interpreted_plan, plan_of
from tilelang_core.runtime.signature import Signature, name_all

if TYPE_CHECKING:
    from tilelang_core.simulate.findings import Findings

_NOT_THE_COMPILER = ("language", "simulate", "tools", "tuning")
"""Folders of the core that have no part in turning IR into machine code."""
Instrument = Callable[[Lowered], Lowered]
"""Changes the finished kernels. Such a variant stays out of the cache."""


@dataclass(frozen=True, slots=True)
class Variant:
    """Either `load` is set, and gives the plan's functions on a device, or `interpret` runs the whole call."""

    plan: Plan
    remarks: tuple[Remark, ...]
    source: Callable[[], str]
    binary: Binary | None = None
    load: Callable[[int], list[Function]] | None = None
    interpret: Callable[..., None] | None = None
    from_cache: bool = False


class Built(Model):
    """A variant with machine code, as data that can leave the process."""

    plan: Plan
    source: str
    binary: Binary
    remarks: tuple[Remark, ...] = ()

    @staticmethod
    def of(variant: Variant) -> Built | None:
        if variant.binary is None:
            return None
        return Built(plan=variant.plan, source=variant.source(), binary=variant.binary, remarks=variant.remarks)

    def with_code(self, code: bytes) -> Built:
        return self.model_copy(update={"binary": self.binary.model_copy(update={"code": code})})

    def variant(self, target: Target) -> Variant:
        load = functools.partial(_load, self.plan, self.binary, target)
        return Variant(self.plan, self.remarks, lambda: self.source, self.binary, load)


def _load(plan: Plan, binary: Binary, target: Target, device: int) -> list[Function]:
    place = {"entry_points": [launch.entry_point for launch in plan.launches], "target": target, "device": device}
    return list(plugin_of(target).require("tilelang_load", binary=binary, **place))


class _Manifest(Model):
    """A cache entry, apart from its machine code."""

    plan: Plan
    source: str
    binary: Binary
    remarks: tuple[tuple[Remark, int | None], ...]
    """Each without its span, and with that span's position in `_spans`: the same IR can come from other lines."""
    unedited: str | None = None
    """What the plugin emitted, if a source callback changed it."""


def built(
    program: ir.Program,
    signature: Signature,
    target: Target,
    options: Options,
    general: bool,
    instrument: Instrument | None = None,
) -> Variant:
    plugin = plugin_of(target)
    key = _key(program, target, options, general, plugin)
    spans = _spans(program)
    stored = None if instrument else _read(key, len(spans))
    if stored and source_edits.edited(stored.unedited or stored.source, target) != stored.source:
        stored = None
    if stored is None:
        chip, lowered = _lower(program, target, options, general, plugin)
        lowered = instrument(lowered) if instrument else lowered
        emitted = plugin.require("tilelang_emit", kernels=lowered.kernels, target=target, options=options)
        source = source_edits.edited(emitted, target)
        try:
            binary = plugin.require(
                "tilelang_build", source=lines.with_directives(source, spans), target=target, options=options
            )
        except CompilerBug as error:
            if source != emitted:
                raise KernelError(error.cause, program.span, "check what the source callback changed") from None
            _refuse_reference_functions(program, error.cause)
            if not _has_foreign_code(program):
                raise
            fix = "check the kernel's prelude and the functions that T.call_extern names"
            raise KernelError(error.cause, program.span, fix) from None
        remarks = (*lowered.remarks, *(_toolchain_remark(text, lowered, program) for text in binary.warnings))
        positions = {span: position for position, span in reversed(list(enumerate(spans)))}
        manifest = _Manifest(
            plan=plan_of(program, signature, lowered, chip, general),
            source=source,
            binary=binary,
            remarks=tuple((dataclasses.replace(remark, span=None), positions.get(remark.span)) for remark in remarks),
            unedited=None if source == emitted else emitted,
        )
        if not instrument:
            _write(key, manifest)
    else:
        manifest = stored
        remarks = tuple(
            dataclasses.replace(remark, span=None if position is None else spans[position])
            for remark, position in manifest.remarks
        )

    def load(device: int) -> list[Function]:
        try:
            return _load(manifest.plan, manifest.binary, target, device)
        except TargetError:
            if stored is None:
                raise
            # Another machine's toolchain may be newer than this one's driver.
            rebuilt = plugin.require(
                "tilelang_build", source=lines.with_directives(manifest.source, spans), target=target, options=options
            )
            functions = _load(manifest.plan, rebuilt, target, device)
            _write(key, manifest.model_copy(update={"binary": rebuilt}))
            return functions

    return Variant(manifest.plan, remarks, lambda: manifest.source, manifest.binary, load, None, stored is not None)


def _toolchain_remark(text: str, lowered: Lowered, program: ir.Program) -> Remark:
    """One that names an engine goes to the first line that uses it."""
    statements = ir.walk(stmt for kernel in lowered.kernels for stmt in kernel.body)
    named = (stmt.span for stmt in statements if isinstance(stmt, ir.Call) and stmt.engine and stmt.engine in text)
    return Remark.of("warning.toolchain", text, next(named, None) or program.span)


def _refuse_reference_functions(program: ir.Program, complaint: str) -> None:
    for stmt in ir.walk(stmt for launch in program.launches for stmt in launch.body):
        name = stmt.args[0] if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN else None
        if isinstance(name, str) and name.startswith("tl::") and name in complaint:
            refusal = no_reference_headers(name)
            refusal.span = stmt.span
            raise refusal from None


def _has_foreign_code(program: ir.Program) -> bool:
    statements = ir.walk(stmt for launch in program.launches for stmt in launch.body)
    calls_out = any(isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN for stmt in statements)
    return calls_out or any(launch.prelude for launch in program.launches)


def _lower(
    program: ir.Program, target: Target, options: Options, general: bool, plugin: Plugin
) -> tuple[Chip, Lowered]:
    from tilelang_core.passes.driver import lower

    chip = plugin.require("tilelang_chip", target=target, options=options)
    return chip, lower(program, chip, options, general)


def reference(program: ir.Program, signature: Signature, options: Options) -> Variant:
    from tilelang_core.passes.check.limits import check
    from tilelang_core.simulate.reference import run

    checked = check(program, None, options)
    interpret = _interpreter(program, program.workspaces, lambda arguments: run(checked, arguments))
    return Variant(interpreted_plan(program, signature), (), lambda: ir.show(program), interpret=interpret)


def simulated(
    program: ir.Program,
    signature: Signature,
    target: Target,
    options: Options,
    general: bool,
    keep: Callable[[Findings], None],
    instrument: Instrument | None = None,
) -> Variant:
    """`keep` gets the simulator's findings after each call."""
    from tilelang_core.simulate import host, machine

    plugin = plugin_of(target)
    chip, lowered = _lower(program, target, options, general, plugin)
    lowered = instrument(lowered) if instrument else lowered
    semantics = plugin.ask("tilelang_semantics", target=target)

    def source() -> str:
        emitted = plugin.ask("tilelang_emit", kernels=lowered.kernels, target=target, options=options)
        return emitted or "\n".join(map(ir.show, lowered.kernels))

    def simulate(arguments: dict[Any, Any]) -> None:
        keep(machine.run(lowered, chip, semantics, arguments))

    run: Callable[[dict[Any, Any]], None] = simulate
    if target.hosted:
        means = plugin.require("tilelang_host", target=target)
        if isinstance(means, host.Emulator):
            run = host.EmulatedKernels(lowered.kernels, chip, means.load(source(), lowered.kernels, options)).run
        else:
            run = host.HostedKernels(lowered.kernels, chip, source(), means).run

    plan = plan_of(program, signature, lowered, chip, general)
    added: list[ir.Buffer | ir.Var] = [*lowered.workspaces, *lowered.derived]
    return Variant(plan, lowered.remarks, source, interpret=_interpreter(program, added, run))


def _interpreter(
    program: ir.Program, added: Iterable[ir.Buffer | ir.Var], run: Callable[[dict[Any, Any]], object]
) -> Callable[..., None]:
    """Adapts `run` to the launcher, which passes every parameter, size and workspace by its name in the plan."""

    def interpret(**values: Any) -> None:
        from tilelang_core.runtime.tensors import as_numpy

        arguments = {declared: values[name] for declared, name in names.items()}
        for declared, value in arguments.items():
            if isinstance(declared, ir.Buffer) and value is not None:
                arguments[declared] = as_numpy(value, declared.dtype)
        run(arguments)

    names = name_all([*program.params, *program.sizes, *added])
    return interpret


def identity_of(program: ir.Program, target: Target, options: Options) -> str:
    """A digest of all that a compilation depends on, apart from the compiler."""
    calls = (stmt for launch in program.launches for stmt in ir.walk(launch.body) if isinstance(stmt, ir.Call))
    parts = [
        ir.show(program),
        [param in program.mentioned for param in program.params],
        [[call.operation.pure, call.operation.definition] for call in calls],
        [span and lines.comment(span) for span in _spans(program)],  # The machine code carries the line numbers.
        [target.model_dump(), options.model_dump()],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _key(program: ir.Program, target: Target, options: Options, general: bool, plugin: Plugin) -> str:
    parts = [identity_of(program, target, options), general, compiler_of(plugin)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def compiler_of(plugin: Plugin) -> tuple[str, str]:
    """Digests of the core and of the plugin."""
    return cache.fingerprint(__name__, _NOT_THE_COMPILER), cache.fingerprint(_module_name(plugin.implementation))


def _module_name(implementation: object) -> str:
    return str(getattr(implementation, "__module__", None) or getattr(implementation, "__name__", ""))


def _spans(program: ir.Program) -> Sequence[Span | None]:
    spans = [program.span, *(param.span for param in program.params if isinstance(param, ir.Buffer))]
    for launch in program.launches:
        spans += [launch.span, *(node.span for node in ir.walk(launch.body))]
        spans += [buffer.span for buffer in ir.buffers_in(launch.body)]
    return spans


def _read(key: str, spans: int) -> _Manifest | None:
    entry = cache.read(key)
    if entry is None:
        return None
    try:
        manifest = _Manifest.model_validate_json(entry.manifest)
    except ValueError:
        return None
    if any(position is not None and not 0 <= position < spans for _, position in manifest.remarks):
        return None
    return manifest.model_copy(update={"binary": manifest.binary.model_copy(update={"code": entry.code})})


def _write(key: str, manifest: _Manifest) -> None:
    if manifest.binary.cacheable:
        without_code = manifest.model_copy(update={"binary": manifest.binary.model_copy(update={"code": b""})})
        cache.write(key, cache.Entry(without_code.model_dump_json().encode(), manifest.binary.code))
