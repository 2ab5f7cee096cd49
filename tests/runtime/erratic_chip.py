"""A plugin behind the real passes. What one of its kernels does depends on its name alone."""

import ctypes
import dataclasses
import json
import os
import resource
import time

import tilelang.language as T
from tilelang_core.plugin import Backend, Binary, Chip, Engine, Function, Lanes, Memory, hookimpl

_corrupted = False


def program(name):
    size = 2**16 if name == "huge" else 32

    @T.prim_func
    def main(X: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared((size,), "float32")
            T.copy(X, staged)
            for i in T.Parallel(size):
                X[i] = staged[size - 1 - i]

    return dataclasses.replace(main, launches=(dataclasses.replace(main.launches[0], name=name),))


def _log(action, name):
    with open(os.environ["ERRATIC_LOG"], "a") as log:
        log.write(json.dumps({"process": os.getpid(), "parent": os.getppid(), "action": action, "name": name}) + "\n")


def _fault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@hookimpl
def tilelang_backend():
    return Backend(
        contract=1, kind="erratic", architectures=("erratic1",), default_architecture="erratic1", device_type="cpu"
    )


@hookimpl
def tilelang_chip():
    memories, engines = (Memory(name="shared", capacity=4096),), (Engine(name="threads"),)
    return Chip(name="erratic", lanes=Lanes(width=32), memories=memories, engines=engines)


@hookimpl
def tilelang_emit(kernels):
    return kernels[0].name.removesuffix("_kernel")


@hookimpl
def tilelang_build(source):
    name = source.split()[-1]
    _log("build", name)
    if name == "kills_the_toolchain":
        _fault()
    return Binary(code=name.encode(), toolchain="erratic 1")


@hookimpl
def tilelang_load(binary):
    name = binary.code.decode()
    _log("load", name)

    def launch(*arguments):
        global _corrupted
        if name == "faults" or (_corrupted and name != "corrupts"):
            _fault()
        _corrupted = name == "corrupts"
        time.sleep({"hangs": 1e4, "slow": 0.2, "corrupts": 0.2}.get(name, 0))

    return [Function(launch)]
