"""The LLVM inside TVM. A binary is optimised LLVM IR, which becomes machine code when it is loaded."""

from __future__ import annotations

import functools
import re
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from tile_cpu import runtime
from tile_cpu.architectures import ARCHITECTURES
from tilelang_core.errors import CompilerBug, TargetError
from tilelang_core.plugin import Binary

WAITS = "blocks_wait"
"""The resource that marks a kernel whose blocks must run at once."""

_llvm_in_use = threading.Lock()

# TVM finds only functions of its own calling convention, so one of those hands out the entry's address. It is
# added at load, since that convention may change while exported kernels last.
_ADDRESS = """
define i32 @__tvm_ffi_{name}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  store {{i32, i32, ptr}} {{i32 1, i32 0, ptr @{name}}}, ptr %result  ; type 1 is an integer
  ret i32 0
}}
"""


@functools.cache
def _tvm() -> Any:
    hook = sys.excepthook
    import tvm.tirx

    sys.excepthook = hook
    if not tvm.get_global_func("target.build.llvm", allow_missing=True):
        raise TargetError("this build of TVM has no LLVM", fix="pip install --force-reinstall apache-tvm")
    return tvm


def _ask(name: str, *arguments: object) -> Any:
    return _tvm().get_global_func(name)(*arguments)


def _host_triple() -> str:
    return str(_ask("target.llvm_get_system_triple")).replace("arm64", "aarch64")


@functools.cache
def host_architectures() -> tuple[str, ...]:
    """Those that this machine can run, best first."""
    features = {name for name, present in _ask("tvm.codegen.llvm.GetHostCPUFeatures").items() if present}
    family = _host_triple().partition("-")[0]
    return tuple(name for name, each in ARCHITECTURES.items() if each.family == family and each.features <= features)


def optimised(source: str, arch: str) -> Any:
    """TVM optimises only modules of its own, so the source is inlined into one that just calls each entry."""
    tvm, architecture = _tvm(), ARCHITECTURES[arch]
    triple = _host_triple() if _host_triple().startswith(architecture.family) else f"{architecture.family}-linux-gnu"
    tuning = {"mattr": architecture.tuning} if architecture.tuning else {}
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": architecture.processor, **tuning})
    callers: dict[str, Any] = {}
    for name in _entries(source):
        table = tvm.tirx.Var("table", "handle")
        body = tvm.tirx.Evaluate(tvm.tirx.call_extern("void", f"{name}.worker", table))
        body = body if callers else tvm.tirx.AttrStmt(0, "pragma_import_llvm", source, body)
        callers[name] = tvm.tirx.PrimFunc([table], body).with_attr("global_symbol", name)
    try:
        with _llvm_in_use:
            return _ask("target.build.llvm", tvm.IRModule(callers), target)
    except RuntimeError as error:
        raise CompilerBug(f"LLVM refuses the generated code: {error}") from None


def _entries(source: str) -> list[str]:
    return re.findall(r"^define void @(\w+)\.worker\(", source, re.MULTILINE)


def build(source: str, arch: str) -> Binary:
    names, lines = _entries(source), source.splitlines()
    code = optimised(source, arch).inspect_source("ll") if names else ""
    return Binary(
        code=code.encode(),
        toolchain=f"LLVM {_ask('target.llvm_version_major')}",
        resources={name: {WAITS: int(runtime.WAITS + name in lines)} for name in names},
    )


def link(binary: Binary, arch: str) -> Any:
    """A module in which each kernel's name is a function that gives its address, for as long as the module lives."""
    if arch not in host_architectures():
        raise TargetError(f"this processor cannot run {arch} code", fix='compile for target="cpu"')
    with tempfile.TemporaryDirectory() as folder, _llvm_in_use:
        path = Path(folder, "kernels.ll")
        path.write_bytes(binary.code + "".join(_ADDRESS.format(name=name) for name in binary.resources).encode())
        try:
            return _ask("ffi.Module.load_from_file.ll", str(path), "ll")
        except RuntimeError as error:
            raise TargetError(f"LLVM cannot load the kernel: {error}", fix="compile it on this machine") from None
