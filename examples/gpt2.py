"""Puts three TileLang kernels into Hugging Face's GPT-2, checks its logits, and times it.

pip install transformers
python examples/gpt2.py                     # downloads distilgpt2
python examples/gpt2.py --random-weights    # downloads nothing
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import tilelang
import tilelang.language as T

MODEL = "distilbert/distilgpt2"
TEXT = "The quick brown fox jumps over the lazy dog, and the dog, who has seen it all before, goes back to sleep. "
FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = 1.4426950408889634


@tilelang.jit(out_idx=[-2, -1])
def add_layer_norm(rows, width, epsilon, dtype):
    matrix, vector = T.Tensor((rows, width), dtype), T.Tensor((width,), dtype)

    @T.prim_func
    def add_layer_norm(X: matrix, Update: matrix, Gain: vector, Bias: vector, Sum: matrix, Y: matrix):
        with T.Kernel(T.ceildiv(rows, 4), threads=128) as tile:
            x = T.alloc_fragment((4, width), "float32")
            square = T.alloc_fragment((4, width), "float32")
            total = T.alloc_fragment((4,), "float32")
            for i, j in T.Parallel(4, width):
                x[i, j] = T.float32(X[tile * 4 + i, j]) + T.float32(Update[tile * 4 + i, j])
            T.copy(x, Sum[tile * 4, 0])
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(4, width):
                x[i, j] -= total[i] / width
                square[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(square, total, dim=1)
            for i, j in T.Parallel(4, width):
                Y[tile * 4 + i, j] = x[i, j] * T.rsqrt(total[i] / width + epsilon) * Gain[j] + Bias[j]

    return add_layer_norm


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def linear_gelu(M, N, K, dtype, bm=128, bn=128, bk=64):
    @T.prim_func
    def linear_gelu(
        X: T.Tensor((M, K), dtype), W: T.Tensor((K, N), dtype), Bias: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=256) as (col, row):
            x = T.alloc_shared((bm, bk), dtype)
            w = T.alloc_shared((bk, bn), dtype)
            y = T.alloc_fragment((bm, bn), "float32")
            T.clear(y)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=4):
                T.copy(X[row * bm, step * bk], x)
                T.copy(W[step * bk, col * bn], w)
                T.gemm(x, w, y)
            for i, j in T.Parallel(bm, bn):
                z = y[i, j] + Bias[col * bn + j]
                y[i, j] = 0.5 * z * (1 + T.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z)))
            T.copy(y, Y[row * bm, col * bn])

    return linear_gelu


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def causal_attention(batch, seq, heads, dim, dtype, block=128):
    """Reads queries, keys and values where the projection left them, so nothing is split or transposed."""
    scale, by_rows = LOG2_E / dim**0.5, T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention(QKV: T.Tensor((batch, seq, 3 * heads * dim), dtype), Out: T.Tensor((batch, seq, heads * dim), dtype)):
        with T.Kernel(T.ceildiv(seq, block), heads, batch, threads=256) as (tile, head, item):
            q = T.alloc_shared((block, dim), dtype)
            k = T.alloc_shared((block, dim), dtype)
            v = T.alloc_shared((block, dim), dtype)
            score = T.alloc_fragment((block, block), "float32")
            weight = T.alloc_fragment((block, block), dtype)
            out = T.alloc_fragment((block, dim), "float32")
            peak = T.alloc_fragment((block,), "float32")
            decay = T.alloc_fragment((block,), "float32")
            mass = T.alloc_fragment((block,), "float32")
            total = T.alloc_fragment((block,), "float32")

            T.copy(QKV[item, tile * block, head * dim], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(tile + 1, num_stages=2):
                T.copy(QKV[item, step * block, (heads + head) * dim], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(block, block):
                    visible = step * block + j <= tile * block + i
                    score[i, j] = T.if_then_else(visible, score[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(block):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(block, block):
                    score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block):
                    total[i] = total[i] * decay[i] + mass[i]
                for i, j in T.Parallel(block, dim):
                    out[i, j] *= decay[i]
                T.copy(score, weight)
                T.copy(QKV[item, step * block, (2 * heads + head) * dim], v)
                T.gemm(weight, v, out, policy=by_rows)
            for i, j in T.Parallel(block, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[item, tile * block, head * dim])

    return attention


class FusedLayers(torch.nn.Module):
    """All of GPT-2's blocks and its last norm, since each residual sum fuses with the norm of the next block.

    It scores whole sequences: it has no cache of keys and values, and padding may only follow the text.
    """

    def __init__(self, blocks, last_norm):
        super().__init__()
        self.blocks, self.last_norm = blocks, last_norm

    def forward(self, hidden, cache=None, *unused, **unused_keywords):
        if cache is not None:
            raise ValueError("FusedLayers keeps no keys and values: pass use_cache=False")
        (batch, seq, width), dtype = hidden.shape, hidden.dtype
        heads, inner = self.blocks[0].attn.num_heads, self.blocks[0].mlp.c_fc.nf
        norm = add_layer_norm(batch * seq, width, self.last_norm.eps, dtype)
        attend = causal_attention(batch, seq, heads, width // heads, dtype)
        expand = linear_gelu(batch * seq, inner, width, dtype)

        stream = hidden.flatten(0, 1)
        update = torch.zeros_like(stream)
        for block in self.blocks:
            stream, x = norm(stream, update, block.ln_1.weight, block.ln_1.bias)
            update = block.attn.c_proj(attend(block.attn.c_attn(x).view(batch, seq, -1)).flatten(0, 1))
            stream, x = norm(stream, update, block.ln_2.weight, block.ln_2.bias)
            update = block.mlp.c_proj(expand(x, block.mlp.c_fc.weight, block.mlp.c_fc.bias))
        return norm(stream, update, self.last_norm.weight, self.last_norm.bias)[1].view_as(hidden)


def with_our_kernels(stock):
    model = copy.deepcopy(stock)
    body = model.transformer
    body.h, body.ln_f = torch.nn.ModuleList([FusedLayers(body.h, body.ln_f)]), torch.nn.Identity()
    return model


def random_model(**sizes):
    """A new model's biases are 0 and its gains 1, which would hide a kernel that ignored them."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.04, **sizes))
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    return model.eval()


def milliseconds(runners, device, rounds):
    """Medians of whole calls by the host's clock. The runners take turns, so that all meet the same conditions."""
    times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            started = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            times[name].append(1e3 * (time.perf_counter() - started))
    return {name: statistics.median(samples) for name, samples in times.items()}


@torch.no_grad()
def main():
    device = tilelang.utils.device.get_current_device()
    on_cpu = device.type == "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--random-weights", action="store_true", help=f"a model of {MODEL}'s sizes, and random tokens")
    parser.add_argument("--batch", type=int, default=1 if on_cpu else 8)
    parser.add_argument("--length", type=int, default=200 if on_cpu else 1024, help="tokens in a sequence, up to 1024")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes the longest")
    options = parser.parse_args()

    torch.manual_seed(0)
    if options.random_weights:
        with device:
            stock = random_model(n_layer=6)
        tokens = torch.randint(stock.config.vocab_size, (options.batch, options.length), device=device)
    else:
        stock = transformers.GPT2LMHeadModel.from_pretrained(MODEL).to(device).eval()
        text = transformers.AutoTokenizer.from_pretrained(MODEL).encode(TEXT) * options.length
        tokens = torch.tensor([text[: options.length]] * options.batch, device=device)
    exact = stock(tokens, use_cache=False).logits

    dtype = torch.float32 if on_cpu else torch.float16
    models = {"eager": stock.to(dtype), "TileLang": with_our_kernels(stock)}
    if not options.no_compile:
        models["torch.compile"] = torch.compile(stock, fullgraph=True)
        models["TileLang + torch.compile"] = torch.compile(models["TileLang"], fullgraph=True)
    runners = {name: lambda model=model: model(tokens, use_cache=False).logits for name, model in models.items()}
    errors = {name: float((run() - exact).abs().max()) for name, run in runners.items()}
    times = milliseconds(runners, device, rounds=5 if on_cpu else 31)

    target = add_layer_norm(tokens.numel(), stock.config.n_embd, stock.config.layer_norm_epsilon, dtype).target
    print(f"GPT-2, 6 layers, {options.batch} × {options.length} tokens, {dtype}, target {target}")
    print(f"{'':26}{'ms':>9}{'speed':>8}  largest error in logits of up to {exact.abs().max():.1f}")
    for name, ms in times.items():
        print(f"{name:26}{ms:9.2f}{times['eager'] / ms:7.2f}×  {errors[name]:.2g}")
    allowed = max(2 * errors["eager"], 1e-4 * float(exact.abs().max()))
    if wrong := [name for name, error in errors.items() if "TileLang" in name and not error <= allowed]:
        raise SystemExit(
            f"{' and '.join(wrong)}: the logits differ from the float32 model's by more than {allowed:.2g}"
        )


if __name__ == "__main__":
    main()
