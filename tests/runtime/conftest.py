"""A plugin that records what the runtime asks of it, behind a stand-in for the passes."""

import dataclasses

import pytest

from tilelang_core import ir, plugin
from tilelang_core.passes.result import Guards, Lowered
from tilelang_core.plugin import Backend, Binary, Chip, Engine, Function, Lanes, Memory, hookimpl
from tilelang_core.runtime import variant

CHIP = Chip(
    name="recorder",
    lanes=Lanes(width=32, max_grid=(2**31 - 1, 100, 100)),
    memories=(Memory(name="shared", capacity=4096),),
    engines=(Engine(name="threads"),),
)


class Recorder:
    def __init__(self):
        self.builds, self.loads, self.launches, self.described = [], [], [], []
        self.adjust = lambda program, lowered, general: lowered
        """Lets a test add guards, descriptors or remarks."""

    def lower(self, program, target, options, general, plugin):
        kernels = tuple(
            ir.Kernel(
                name=f"kernel{number}",
                arguments=(*program.params, *program.sizes, *program.workspaces),
                grid=launch.grid,
                blocks=launch.blocks,
                grid_size=ir.Var("grid_size"),
                thread_shape=launch.thread_shape,
                thread=launch.thread,
                warp=ir.Var("warp"),
                body=(),
            )
            for number, launch in enumerate(program.launches)
        )
        return CHIP, self.adjust(program, Lowered(kernels, program.workspaces, Guards(), ()), general)

    def change_kernel(self, **fields):
        """Each value is a function of the program."""

        def adjust(program, lowered, general):
            kernel = dataclasses.replace(lowered.kernels[0], **{name: make(program) for name, make in fields.items()})
            return lowered if general else dataclasses.replace(lowered, kernels=(kernel,))

        self.adjust = adjust

    @hookimpl
    def tilelang_backend(self):
        return Backend(
            contract=1,
            kind="recorder",
            architectures=("recorder1", "recorder2"),
            default_architecture="recorder1",
            device_type="cpu",
        )

    @hookimpl
    def tilelang_emit(self, kernels):
        return " ".join(kernel.name for kernel in kernels)

    @hookimpl
    def tilelang_build(self, source, options):
        self.builds.append(options)
        return Binary(code=b"\0\xff" + source.encode(), toolchain="recorder 1", resources={"kernel0": {"registers": 7}})

    @hookimpl
    def tilelang_load(self, binary, entry_points, device):
        self.loads.append(binary.code)

        def describe(*arguments):
            self.described.append(arguments)
            return f"descriptor {len(self.described)}"

        def function(name):
            return Function(lambda *arguments: self.launches.append((name, *arguments)), lambda shared: 6, describe)

        return [function(entry_point.name) for entry_point in entry_points]


@pytest.fixture
def recorder(monkeypatch, tmp_path):
    recorder = Recorder()
    monkeypatch.setattr(variant, "_lower", recorder.lower)
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    plugin.register(recorder)
    yield recorder
    plugin.unregister("recorder")
