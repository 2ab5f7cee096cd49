"""Runs example scripts that were written for an NPU on `sim:ascend`, and counts those whose own checks pass.

    python plugins/tile_ascend/tests/run_examples.py ../tilelang-ascend/examples/{gemm,gemv}/*.py

The scripts are not changed. Tensors stay on the CPU, and torch-npu's few operators are written in torch. A call on
more than `--most-elements` is left out with its check; a script passes only if another call was checked.
"""

import argparse
import contextlib
import io
import os
import runpy
import sys
import types
import warnings

import torch
import torch.nn.functional as F

import tilelang
from tilelang_core.runtime.kernel import JITKernel


def gradient(function, upstream, x):
    x = x.float().requires_grad_()
    result = function(x)
    return torch.autograd.grad(result, x, upstream.float()[:, : result.shape[1]])[0].to(upstream.dtype)


def swiglu(x):
    gate, value = x.float().chunk(2, -1)
    return (F.silu(gate) * value).to(x.dtype)


def pretend_to_have_an_npu():
    torch.Tensor.npu = lambda tensor: tensor
    torch.npu = types.SimpleNamespace(synchronize=lambda: None)
    torch.set_default_device = lambda device: None
    torch.ops.npu.npu_swiglu = swiglu
    torch.ops.npu.npu_swiglu_backward = lambda dy, x: gradient(swiglu, dy, x)
    backward = types.SimpleNamespace(npu_gelu_backward=lambda dy, x, approximate: gradient(F.gelu, dy, x))
    sys.modules["torch_npu"] = backward
    backward.npu = types.SimpleNamespace(is_available=lambda: False)
    tilelang.profiler.do_bench = lambda function, **options: 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+")
    parser.add_argument("--most-elements", type=int, default=2**31)
    parser.add_argument("--arguments", default="", help="for each script that takes --m, --n and --k")
    options = parser.parse_args()
    os.environ["TILELANG_FORCE_TARGET"] = "sim:ascend"
    warnings.simplefilter("ignore")
    pretend_to_have_an_npu()
    checks, left_out, call, compare = [], [], JITKernel.__call__, torch.testing.assert_close

    def limited(kernel, *tensors):
        if max(tensor.numel() for tensor in tensors) > options.most_elements:
            left_out.append(torch.empty(0))
            return left_out[-1]
        return call(kernel, *tensors)

    def check(*tensors, **tolerances):
        if not any(tensor is missing for tensor in tensors for missing in left_out):
            checks.append(compare(*tensors, **tolerances))

    JITKernel.__call__ = limited
    torch.testing.assert_close = check
    passed = 0
    for script in options.scripts:
        checks.clear()
        left_out.clear()
        with open(script, encoding="utf-8") as file:
            text = file.read()
        pairs = zip(options.arguments.split()[::2], options.arguments.split()[1::2], strict=True)
        sys.argv, outcome = [script, *(word for pair in pairs if f'"{pair[0]}"' in text for word in pair)], ""
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                runpy.run_path(script, run_name="__main__")
        except (Exception, SystemExit) as error:
            checks.clear()
            outcome = f": {type(error).__name__}: {str(error)[:400]}"
        passed += bool(checks)
        print(
            f"{'ok  ' if checks else 'FAIL'} {script}: {len(checks)} checks, {len(left_out)} left out{outcome}",
            flush=True,
        )
    print(f"{passed} of {len(options.scripts)} passed")


if __name__ == "__main__":
    main()
