"""Turns activations into float8: with a scale for each token, or after SwiGLU with one for each group of 128."""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LARGEST = 448.0
GROUP = 128


@tilelang.jit(out_idx=[-2, -1])
def per_token(hidden, threads=128):
    tokens = T.dynamic("tokens")

    @T.prim_func
    def main(
        X: T.Tensor((tokens, hidden), "bfloat16"),
        Y: T.Tensor((tokens, hidden), "float8_e4m3fn"),
        Scale: T.Tensor((tokens,), "float32"),
    ):
        with T.Kernel(tokens, threads=threads) as token:
            x, scale = T.alloc_fragment((1, hidden), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[token, 0], x)
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(1):
                scale[i] = T.max(scale[i], 1e-6) / LARGEST
                Scale[token + i] = scale[i]
            for i, j in T.Parallel(1, hidden):
                Y[token + i, j] = T.clamp(x[i, j] / scale[i], -LARGEST, LARGEST)

    return main


@tilelang.jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def swiglu_per_group(hidden, bm=32):
    if hidden % GROUP:
        raise ValueError(f"the hidden size must be a multiple of {GROUP}, not {hidden}")
    tokens = T.dynamic("tokens")

    @T.prim_func
    def main(
        X: T.Tensor((tokens, 2 * hidden), "bfloat16"),
        Y: T.Tensor((tokens, hidden), "float8_e4m3fn"),
        Scale: T.Tensor((hidden // GROUP, tokens), "float32"),
    ):
        with T.Kernel(hidden // GROUP, T.ceildiv(tokens, bm), threads=128) as (group, tile):
            x, scale = T.alloc_fragment((bm, GROUP), "float32"), T.alloc_fragment((bm,), "float32")
            for i, j in T.Parallel(bm, GROUP):
                gate = T.cast(X[tile * bm + i, group * GROUP + j], "float32")
                x[i, j] = gate * T.sigmoid(gate) * X[tile * bm + i, hidden + group * GROUP + j]
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(bm):
                scale[i] = T.max(scale[i], 1e-6) / LARGEST
                Scale[group, tile * bm + i] = scale[i]
            for i, j in T.Parallel(bm, GROUP):
                Y[tile * bm + i, group * GROUP + j] = T.clamp(x[i, j] / scale[i], -LARGEST, LARGEST)

    return main


def per_token_reference(x):
    """The values before they are rounded to float8, and their scales."""
    scale = x.float().abs().amax(-1).clamp_min(1e-6) / LARGEST
    return x / scale[..., None], scale


def swiglu_per_group_reference(x):
    gate, up = x.float().chunk(2, 1)
    values, scale = per_token_reference((F.silu(gate) * up).unflatten(1, (-1, GROUP)))
    return values.flatten(1), scale.T


def check(device, tokens=5, hidden=128):
    x = torch.randn(tokens, 2 * hidden, device=device).bfloat16()
    for (y, scale), (values, expected) in (
        (per_token(2 * hidden)(x[:3]), per_token_reference(x[:3])),
        (swiglu_per_group(hidden)(x), swiglu_per_group_reference(x)),
    ):
        torch.testing.assert_close(scale, expected, rtol=1e-4, atol=0)
        torch.testing.assert_close(y.float(), values, rtol=0.063, atol=2e-3)  # half a step of float8


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
