"""Random programs have torch's gradients, however they are arranged into launches.

Many more run with `python -m tests.gradients.test_random_programs TARGET FIRST_SEED END_SEED`.
"""

import contextlib
import gc
import io
import sys
import time
from unittest import mock

import pytest
import torch

import tilelang
from tests.gradients.checks import as_if_large, assert_matches, gradients
from tests.gradients.programs import random_program
from tests.gradients.tiled_programs import tiled_program
from tilelang_core.plugin.targets import device_type_of
from tilelang_core.transforms.gradient import launches, saving


@contextlib.contextmanager
def settings_of(seed):
    torch.use_deterministic_algorithms(seed % 4 == 3)
    try:
        with as_if_large() if seed % 5 else contextlib.nullcontext():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def on_its_device(kernel, arguments):
    return [each.to(device_type_of(kernel.target)) if torch.is_tensor(each) else each for each in arguments]


def precision_on(target):
    return ("float32", 1e-4) if "ascend" in target else ("float64", 1e-9)


def check(seed, target):
    dtype, tolerance = precision_on(target)
    source, program, reference, inputs = random_program(seed, dtype)
    print(source)
    kernel = tilelang.compile(program, target=target)

    def call(*given):
        arguments = on_its_device(kernel, given)
        kernel(*arguments)
        return [each.cpu() for each in arguments[3:-3]]

    with settings_of(seed):
        assert_matches(call, reference, inputs, tolerance)


def check_tiled(seed, target):
    dtype, tolerance = precision_on(target)
    source, program, inputs = tiled_program(seed, dtype)
    print(source)
    with (
        mock.patch.object(launches, "arranged", lambda space, whole, *_: [whole]),
        mock.patch.object(launches, "regular", lambda space, nodes: nodes),
        mock.patch.object(saving, "has_long_loop", lambda launch: False),
    ):
        expected = gradients(tilelang.compile(program, -1, target="reference"), inputs)
    kernel = tilelang.compile(program, -1, target=target)
    with settings_of(seed):
        actual = gradients(lambda *given: kernel(*on_its_device(kernel, given)).cpu(), inputs)
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("seed", [*range(8), 61])
def test_a_few(seed):
    check(seed, "reference")


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_few_tiled(seed):
    check_tiled(seed, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [check, check_tiled])
@pytest.mark.parametrize(("target", "count"), [("reference", 1000), ("cpu", 100), ("sim:sm_90a", 100)])
def test_many(kind, target, count):
    for seed in range(count):
        kind(seed, target)


def main(target, first, end):
    """Most of the time goes to the compiler's passes. The collector is kept from going through torch's objects too."""
    failed = []
    for seed in range(int(first), int(end)):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                (check_tiled if seed % 10 == 9 else check)(seed, target)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {error!r}")
        gc.collect()
        gc.freeze()
        if seed % 10 == 9:
            print(f"up to seed {seed}, {len(failed)} failed, in {time.process_time():.0f} s", flush=True)
    return bool(failed)


if __name__ == "__main__":
    gc.set_threshold(100_000)
    sys.exit(main(*sys.argv[1:]))
