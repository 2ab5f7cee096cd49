"""The plain GEMM of `examples/plain_kernels.py` against cuBLAS and Triton, and what it costs the host.

    python -m benchmarks.gemm [--parts compile launch speed sm80] [--shapes 4096x4096x4096 ...] [--tiles 0 1]

Every result is checked before it is timed. The exit status is 1 if anything of ours fails or is wrong.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

import tilelang
from examples.plain_kernels import add_into, gemm

if TYPE_CHECKING:
    from benchmarks.timing import Runner

Sizes = tuple[int, ...]

SHAPES = [
    *((n, n, n) for n in (1024, 2048, 4096, 8192)),
    *((8192, 8192, 1024), (4096, 14336, 4096), (4000, 4000, 4000)),
]
# rows, columns, depth, stages, threads
TILES = [
    (128, 256, 64, 4, 256),
    (128, 256, 64, 3, 256),
    (128, 128, 64, 4, 256),
    (64, 128, 64, 4, 128),
    (256, 128, 64, 4, 256),
]
SM80_SHAPE = (4096, 4096, 4096)
SM80_CONFIGS = {tilelang.PassConfigKey.TL_DISABLE_WGMMA: True, tilelang.PassConfigKey.TL_DISABLE_TMA_LOWER: True}
PARTS = ("compile", "launch", "speed", "sm80")


def build(shape: Sizes, tile: Sizes, sm80: bool, target: str) -> tilelang.JITKernel:
    """The output is an argument, so that it can be spoilt before each check."""
    program = gemm.get_tir(*shape, **dict(zip(("bm", "bn", "bk", "stages", "threads"), tile, strict=True)))
    return tilelang.compile(program, target=target, pass_configs=SM80_CONFIGS if sm80 else None)


def fill_cache(shape: Sizes, tile: Sizes, sm80: bool, target: str) -> None:
    build(shape, tile, sm80, target)


def label(sizes: Sizes) -> str:
    return "/".join(["x".join(map(str, sizes[:3])), *map(str, sizes[3:])])


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        import torch

        self.options, self.failed = options, False
        self.tiles = [TILES[index] for index in options.tiles]
        self.target = str(tilelang.utils.target.determine_target(options.target, return_object=True))
        on_card = self.target.startswith("sm_") and torch.cuda.is_available()
        self.device = "cuda" if on_card else "cpu"
        name = torch.cuda.get_device_name() if on_card else "the CPU"
        print(f"target {self.target} on {name}, torch {torch.__version__}")

    def attempt(self, what: str, action: Callable[[], Any], ours: bool = True) -> Any:
        try:
            return action()
        except Exception as error:
            self.failed |= ours
            print(f"  FAILED {what}: {type(error).__name__}: {str(error)[:600]}")
            if self.options.verbose:
                traceback.print_exc()
            return None

    def compile(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, "TILELANG_CACHE_DIR": folder, "TILELANG_FORCE_TARGET": self.target}
            environment.pop("TILELANG_DISABLE_CACHE", None)

            def run(*flags: str) -> Any:
                command = [sys.executable, "-m", "benchmarks.compile_time", *flags]
                return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

            cold, hit = run("--after-imports"), run()
        print(f"cold compile, imports aside: {cold['cpu']:.2f} s of CPU, {cold['wall']:.2f} s in all")
        if hit["from_cache"]:
            print(f"disk hit, first kernel of a process: {hit['wall'] * 1e3:.0f} ms; TVM imported: {hit['tvm']}")
        else:
            print("disk hit: none, the kernel was compiled again")

    def launch(self) -> None:
        import torch

        from benchmarks import timing

        a, b, c = torch.randn(3, 1024, device=self.device).unbind()
        add = tilelang.compile(add_into.get_tir(1024), target=self.target)
        add(a, b, c)
        timing.require_close("add_into", c, a + b)
        runners = {"torch.add": lambda: torch.add(a, b, out=c), "add_into": lambda: add(a, b, c)}
        if product := self.attempt("gemm", lambda: build((128, 128, 64), TILES[3], False, self.target)):
            x, y, z = (torch.randn(*shape, device=self.device).half() for shape in ((128, 64), (64, 128), (128, 128)))
            runners |= {"torch.mm": lambda: torch.mm(x, y, out=z), "gemm": lambda: product(x, y, z)}
        times = timing.host_us(runners, self.device, *(() if self.device == "cuda" else (1, 1)))
        print("host time per launch:", ", ".join(f"{name} {us:.2f} us" for name, us in times.items()))
        print(f"  add_into takes {times['add_into'] / times['torch.add']:.2f} times as long as torch.add")

    def speed(self) -> None:
        print("float16 GEMM; speeds relative to cuBLAS")
        rows = [self.compare(shape, False, not self.options.no_triton) for shape in self.options.shapes]
        for name in ("ours", "Triton"):
            if all(name in row for row in rows):
                print(f"geometric mean, {name}: {statistics.geometric_mean(row[name] for row in rows):.3f}")

    def sm80(self) -> None:
        print("the sm_80 code path (no wgmma, no TMA), built for this card")
        self.compare(self.options.sm80_shape, True, False)

    def compare(self, shape: Sizes, sm80: bool, with_triton: bool) -> dict[str, float]:
        import torch

        from benchmarks import timing

        m, n, k = shape
        a, b, c = (torch.randn(*size, device=self.device).half() for size in ((m, k), (k, n), (m, n)))
        expected = a.float() @ b.float()

        def ours(tile: Sizes) -> Runner:
            return functools.partial(build(shape, tile, sm80, self.target), a, b, c)

        def checked(make: Callable[[Sizes], Runner], tile: Sizes) -> Runner:
            runner = make(tile)
            c.fill_(float("nan"))
            runner()
            timing.require_close("the product", c, expected)
            return runner

        rivals: dict[str, tuple[Callable[[Sizes], Runner], Sequence[Sizes]]] = {"ours": (ours, self.tiles)}
        if with_triton and self.device == "cuda":
            from benchmarks import triton_matmul

            cores = torch.cuda.get_device_properties(a.device).multi_processor_count
            rivals["Triton"] = functools.partial(triton_matmul.runner, a, b, c, cores=cores), triton_matmul.TILES

        finalists: dict[str, Runner] = {"cuBLAS": lambda: torch.mm(a, b, out=c)}
        chosen, details = {}, []
        for name, (make, tiles) in rivals.items():
            runners = {}
            for tile in tiles:
                what = f"{name}, {label(shape)} with {label(tile)}"
                if runner := self.attempt(what, functools.partial(checked, make, tile), name == "ours"):
                    runners[label(tile)] = runner
            if runners:
                chosen[name], trials = timing.fastest(runners, self.device)
                finalists[name] = runners[chosen[name]]
                details.append(f"    {name}: " + ", ".join(f"{tile} {ms * 1e3:.1f} us" for tile, ms in trials.items()))
        times = timing.device_ms(finalists, self.device, self.options.rounds)
        ratios = {name: times["cuBLAS"] / times[name] for name in chosen}
        figures = "".join(f"  {name} {ratio:.3f} ({chosen[name]})" for name, ratio in ratios.items())
        print(f"{label(shape):>16}  cuBLAS {2e-9 * m * n * k / times['cuBLAS']:4.0f} TFLOP/s{figures}")
        if self.options.verbose:
            print(*details, sep="\n")
        return ratios

    def precompile(self) -> None:
        """Fills the disk cache from many processes. A failure shows again, with its message, when it matters."""
        jobs = [(shape, False) for shape in self.options.shapes if "speed" in self.options.parts]
        jobs += [(self.options.sm80_shape, True)] * ("sm80" in self.options.parts)
        if jobs and self.device == "cuda":
            workers = min(len(jobs) * len(self.tiles), os.cpu_count() or 1, 16)
            with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
                for shape, sm80 in jobs:
                    for tile in self.tiles:
                        pool.submit(fill_cache, shape, tile, sm80, self.target)


def parse_options() -> argparse.Namespace:
    def sizes(text: str) -> Sizes:
        m, n, k = map(int, text.split("x"))
        return m, n, k

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shapes", nargs="+", type=sizes, default=SHAPES, metavar="MxNxK")
    parser.add_argument("--sm80-shape", type=sizes, default=SM80_SHAPE, metavar="MxNxK")
    tiles = ", ".join(f"{index}: {label(tile)}" for index, tile in enumerate(TILES))
    parser.add_argument(
        "--tiles", nargs="+", type=int, choices=range(len(TILES)), default=range(len(TILES)), help=tiles
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--no-triton", action="store_true")
    parser.add_argument("--verbose", "-v", action="store_true", help="each tile's time, and tracebacks")
    return parser.parse_args()


def main() -> int:
    started = time.perf_counter()
    benchmark = Benchmark(parse_options())
    benchmark.precompile()
    for part in PARTS:
        if part in benchmark.options.parts:
            benchmark.attempt(part, getattr(benchmark, part))
            sys.stdout.flush()
    print(f"finished in {time.perf_counter() - started:.0f} s")
    return int(benchmark.failed)


if __name__ == "__main__":
    sys.exit(main())
