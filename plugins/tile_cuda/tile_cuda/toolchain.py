"""Builds CUDA C++ with NVRTC, which needs neither a toolkit nor a card."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import nvrtc

from tile_cuda import clamps, dependence, headers, launch_bounds, losses
from tile_cuda.architectures import capability, is_ptx
from tilelang_core.errors import ArgumentError, CompilerBug, TargetError
from tilelang_core.plugin import Binary, Options

_FILE = "kernel.cu"
_INCLUDE = re.compile(r"^\s*#\s*include\s*([<\"])", re.MULTILINE)

_WITH_VALUE: dict[tuple[str, ...], str | None] = {
    # nvcc's spellings: NVRTC's
    ("-D", "--define-macro"): "--define-macro",
    ("-U", "--undefine-macro"): "--undefine-macro",
    ("-I", "--include-path", "-isystem", "--system-include"): "--include-path",
    ("-include", "--pre-include"): "--pre-include",
    ("-Xptxas", "--ptxas-options"): "--ptxas-options",
    **{(f"-{name}", f"--{name}"): f"--{name}" for name in ("ftz", "prec-div", "prec-sqrt", "fmad", "maxrregcount")},
    ("-std", "--std"): "--std",
    # These concern the host or the choice of architecture, so they go, and their values with them.
    ("-Xcompiler", "--compiler-options", "-Xlinker", "-Xcudafe", "-ccbin", "-gencode", "--generate-code"): None,
    ("-arch", "--gpu-architecture", "-code", "-t", "--threads", "-diag-suppress", "--diag-suppress"): None,
}
_VALUED = {spelling: name for spellings, name in _WITH_VALUE.items() for spelling in spellings}
_SWITCHES = {
    **{"use_fast_math": "--use_fast_math", "extra-device-vectorization": "--extra-device-vectorization"},
    **dict.fromkeys(("lineinfo", "generate-line-info"), "--generate-line-info"),
    **dict.fromkeys(("G", "device-debug"), "--device-debug"),
}
_HINT = re.compile(r"-O[0-3s]?|-[gwv]|-W.*|--?expt-.*|--?extended-lambda|--verbose|-[lL].+|--?res(ource)?-usage")
_UNOPTIMISED = (
    "the kernel is built without ptxas's optimisations, which would miscompile an integer clamp or extreme in it; "
    "for full speed, write that with T.min and T.max"
)


def build(source: str, arch: str, options: Options) -> Binary:
    flags, ignored = translate(options.flags)
    arguments = _arguments(source, arch, flags, options)
    if is_ptx(arch):
        arguments.append(f"--define-macro={clamps.FENCE_MACRO}")  # The driver's ptxas may be one that needs it.
    may_start_early = dependence.WAIT in source and "__restrict__" in source
    if may_start_early and is_ptx(arch):  # Its machine code cannot be checked.
        source = source.replace("__restrict__", "")
    code, log = _compile(source, arguments, "PTX" if is_ptx(arch) else "CUBIN")
    if (roomier := launch_bounds.relaxed(source, dict(_resources(log)))) != source:
        return build(roomier, arch, options)
    warnings = [f"the flag {flag} means nothing to NVRTC, and is ignored" for flag in ignored]
    major, minor = capability(arch)
    if not is_ptx(arch) and clamps.is_suspect(code, major * 10 + minor, version()):
        arguments.append(f"--define-macro={clamps.FENCE_MACRO}")
        code, log = _compile(source, arguments)
        if clamps.is_faulty(code, major * 10 + minor, version(), lambda: _ptx(source, arguments)):
            code, log = _compile(source, [*arguments, "--ptxas-options=-O0"])
            warnings.append(_UNOPTIMISED)
    if may_start_early and not is_ptx(arch) and dependence.may_load_early(code):
        return build(source.replace("__restrict__", ""), arch, options)
    warnings += [losses.explained(line) for line in log.splitlines() if "Performance Loss" in line]
    return Binary(
        code=code,
        toolchain="NVRTC {}.{}".format(*version()),
        resources=dict(_resources(log)),
        warnings=tuple(warnings),
        cacheable=not _names_files(flags) and '"' not in _INCLUDE.findall(source),
    )


def ptx_of(source: str, arch: str, options: Options) -> str:
    """The PTX from which `build` first makes machine code."""
    return _ptx(source, _arguments(source, arch, translate(options.flags)[0], options))


def _ptx(source: str, arguments: Sequence[str]) -> str:
    virtual = arguments[0].replace("sm_", "compute_")  # NVRTC then stops before ptxas.
    return _compile(source, [virtual, *arguments[1:]], "PTX")[0].rstrip(b"\0").decode(errors="replace")


def _names_files(flags: Sequence[str]) -> bool:
    return any(flag.startswith(("--include-path", "--pre-include")) for flag in flags)


def _arguments(source: str, arch: str, flags: Sequence[str], options: Options) -> list[str]:
    _require(arch)
    arguments = [f"--gpu-architecture={arch}", "--ptxas-options=-v", *flags]
    if not {"--generate-line-info", "--device-debug"} & {*flags}:
        arguments.append("--generate-line-info")  # It changes no instruction.
    if options.fast_math and "--use_fast_math" not in flags:
        arguments.append("--use_fast_math")
    if (level := options.plugin.get("tl.ptxas_register_usage_level")) is not None:
        arguments.append(f"--ptxas-options=--register-usage-level={level}")
    if version() >= (12, 9):
        arguments.append("--no-cache")  # NVRTC's own cache starts the driver, and its hits have no log.
    if _INCLUDE.search(source) or _names_files(flags):
        arguments += [f"--include-path={folder}" for folder in headers.folders()]
        arguments += headers.FLAGS
    return arguments


def translate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """NVRTC's form of nvcc's flags, and those that are neither understood nor known to be mere hints."""
    flags: list[str] = []
    ignored: list[str] = []
    remaining = iter(words)
    for word in remaining:
        spelling, joined, value = word.partition("=")
        if spelling not in _VALUED and word[:2] in ("-D", "-U", "-I"):
            spelling, joined, value = word[:2], "=", word[2:]
        if spelling in _VALUED:
            value = value if joined else next(remaining, "")
            parts = value.split(",") if _VALUED[spelling] == "--ptxas-options" else [value]
            flags += [
                f"{_VALUED[spelling]}={part}" for part in parts if _VALUED[spelling] and not _HINT.fullmatch(part)
            ]
        elif word.lstrip("-") in _SWITCHES:
            flags.append(_SWITCHES[word.lstrip("-")])
        elif not _HINT.fullmatch(word):
            ignored.append(word)
    return list(dict.fromkeys(flags)), ignored


@functools.cache
def version() -> tuple[int, int]:
    try:
        major, minor = _ok(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:
        raise TargetError(
            f"NVRTC, which builds CUDA kernels, did not load: {error}",
            fix="install a CUDA build of torch, or pip install './plugins/tile_cuda[cu13]' ([cu12] for CUDA 12)",
        ) from None
    return major, minor


def _require(arch: str) -> None:
    major, minor = capability(arch)
    installed = "{}.{}".format(*version())
    (supported,) = _ok(nvrtc.nvrtcGetSupportedArchs())
    if major * 10 + minor in supported:
        return
    if major * 10 + minor < min(supported):
        raise TargetError(
            f"{arch} needs NVRTC 12, and {installed} is installed",
            fix="pip install './plugins/tile_cuda[cu12]', with a CUDA 12 build of torch",
        )
    raise TargetError(f"{arch} needs a newer NVRTC than {installed}", fix="pip install -U './plugins/tile_cuda[cu13]'")


def _compile(source: str, arguments: Sequence[str], product: str = "CUBIN") -> tuple[bytes, str]:
    names, texts = ([each.encode() for each in side] for side in (headers.STANDARD, headers.STANDARD.values()))
    (program,) = _ok(nvrtc.nvrtcCreateProgram(source.encode(), _FILE.encode(), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), [argument.encode() for argument in arguments])
        log = bytearray(*_ok(nvrtc.nvrtcGetProgramLogSize(program)))
        _ok(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise _failure(text or status.name)
        code = bytearray(*_ok(getattr(nvrtc, f"nvrtcGet{product}Size")(program)))
        _ok(getattr(nvrtc, f"nvrtcGet{product}")(program, code))
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _ok(result: Sequence[Any]) -> Sequence[Any]:
    if result[0]:
        raise TargetError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _failure(log: str) -> Exception:
    # A header's warnings could crowd the errors out.
    messages = [each for each in log.strip().split("\n\n") if "error" in each] or [log.strip()]
    errors = "\n".join(line for each in messages for line in each.splitlines() if not line.startswith("ptxas info"))[
        :4000
    ]
    if "open source file" in log:
        return headers.missing(errors, version()[0])
    if re.search(r"^nvrtc: error: (-|.*option)|^ptxas fatal.*option", log, re.MULTILINE):
        return ArgumentError(f"NVRTC refused a flag:\n{errors}", fix="correct compile_flags")
    return CompilerBug(f"NVRTC refused the generated code:\n{errors}")


def _resources(log: str) -> Iterator[tuple[str, dict[str, int]]]:
    for section in log.split("Compiling entry function '")[1:]:

        def figure(pattern: str, section: str = section) -> int:
            return next(map(int, re.findall(pattern, section)), 0)

        yield (
            section.partition("'")[0],
            {
                "registers": figure(r"Used (\d+) registers"),
                "spill_bytes": figure(r"(\d+) bytes spill stores"),
                "stack_bytes": figure(r"(\d+) bytes stack frame"),
            },
        )
