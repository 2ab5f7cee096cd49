"""The CUDA C++ helpers that kernels call, written without headers."""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.emit import library as portable

_MBARRIER = "unsigned long long* barrier"
_AT = '"r"(tl_shared(barrier))'
_OPEN = ptx.asm("mbarrier.init.shared::cta.b64 [%0], %1;", (), [_AT, '"r"(arrivals)'])
_ARRIVE = ptx.asm("mbarrier.arrive.shared::cta.b64 _, [%0];", (), [_AT])
_EXPECT = ptx.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", (), [_AT, '"r"(bytes)'])
_AWAIT = ptx.asm(
    "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}",
    (),
    [_AT, '"r"(phase)'],
)
MBARRIERS = "\n".join(
    [
        ptx.function("tl_open", f"{_MBARRIER}, int arrivals", [_OPEN]),
        ptx.function("tl_arrive", _MBARRIER, [_ARRIVE]),
        ptx.function("tl_arrive_expecting", f"{_MBARRIER}, int bytes", [_EXPECT]),
        ptx.function("tl_await", f"{_MBARRIER}, int phase", [_AWAIT]),
    ]
)
"""A channel's slot is an mbarrier in shared memory."""

CLUSTER_BARRIER = ptx.function(
    "meet_twin", "", ["__syncwarp();", ptx.asm("barrier.cluster.arrive; barrier.cluster.wait;")]
)
EXPECT_BYTES = ptx.function(
    "tl_expect",
    f"{_MBARRIER}, int bytes",
    [ptx.asm("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;", (), [_AT, '"r"(bytes)'])],
)
_IN_FIRST = [f'"r"(tl_shared(barrier) & {ptx.IN_FIRST_BLOCK})', '"r"(bytes)']
EXPECT_IN_FIRST_BLOCK = ptx.function(
    "tl_arrive_expecting_in_first",
    f"{_MBARRIER}, int bytes",
    [ptx.asm("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;", (), _IN_FIRST)],
)
EXPECT_BYTES_IN_FIRST_BLOCK = ptx.function(
    "tl_expect_in_first",
    f"{_MBARRIER}, int bytes",
    [ptx.asm("mbarrier.expect_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;", (), _IN_FIRST)],
)
ARRIVE_AFTER_COPIES = ptx.function(
    "tl_arrive_after_copies", _MBARRIER, [ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", (), [_AT])]
)
PUBLISH_AT_BLOCK = ptx.function(
    "tl_publish_at",
    f"{_MBARRIER}, int rank",
    [
        ptx.asm(
            "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; "
            "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [far];}",
            (),
            [_AT, '"r"(rank)'],
        )
    ],
)
AWAIT_BLOCKS = ptx.function(
    "tl_await_blocks",
    f"{_MBARRIER}, int phase",
    [_AWAIT.replace("parity.shared", "parity.acquire.cluster.shared")],
)
"""These two also hand over what threads have stored in another block, which costs a fence on each side."""
IN_BLOCK = """
template <class T> TL_FUNCTION T* tl_in_block(T* address, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return address;
}"""
ARRIVE_AT_BLOCK = ptx.function(
    "tl_arrive_at",
    f"{_MBARRIER}, int rank",
    [
        ptx.asm(
            "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}",
            (),
            [_AT, '"r"(rank)'],
        )
    ],
)

ORDERED = """
template <bool RELEASE, bool ACQUIRE, bool TOTAL, class Access> TL_FUNCTION auto tl_ordered(Access access) {
  if (TOTAL) __threadfence();
  else if (RELEASE) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  auto result = access();
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
  if (ACQUIRE) asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  if (ACQUIRE) asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
  return result;
}"""

SWAP_HALF = ptx.function(
    "tl_swap_half",
    "unsigned short* target, unsigned short seen, unsigned short wanted",
    [ptx.asm("atom.cas.b16 %0, [%1], %0, %2;", ['"+h"(seen)'], ['"l"(target)', '"h"(wanted)']), "return seen;"],
    "unsigned short",
)

GRID_COUNTER = """
// The driver gives each cooperative launch a workspace, whose second word is for this. Cooperative groups use it too.
TL_FUNCTION unsigned* tl_grid_counter() {
  unsigned high, low;
  asm("mov.u32 %0, %%envreg1;" : "=r"(high));
  asm("mov.u32 %0, %%envreg2;" : "=r"(low));
  return (unsigned*)((unsigned long long)high << 32 | low) + 1;
}"""

SYNC_GRID = portable.grid_barrier(
    barrier="__syncthreads()",
    fence="__threadfence()",
    add="atomicAdd",
    load="*(volatile unsigned*)",
    thread="threadIdx.x + threadIdx.y + threadIdx.z",
    block="blockIdx.x + blockIdx.y + blockIdx.z",
    blocks="gridDim.x * gridDim.y * gridDim.z",
)

FOREIGN_HEADERS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#ifdef CUTLASS_HOST_DEVICE  // Source that uses CUTLASS expects its types.
#include <cutlass/numeric_types.h>
using half_t = cutlass::half_t;
using bfloat16_t = cutlass::bfloat16_t;
using fp8_e4_t = cutlass::float_e4m3_t;
using fp8_e5_t = cutlass::float_e5m2_t;
#else
using half_t = __half;
using bfloat16_t = __nv_bfloat16;
using fp8_e4_t = __nv_fp8_e4m3;
using fp8_e5_t = __nv_fp8_e5m2;
#endif
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
#define TL_DEVICE __device__ __forceinline__"""

FOREIGN_TYPES = {"float16": "half_t", "bfloat16": "bfloat16_t", "float8_e4m3fn": "fp8_e4_t", "float8_e5m2": "fp8_e5_t"}


def send_to_block(bits: int) -> str:
    word, constraint = ("unsigned", "r") if bits == 32 else ("unsigned long long", "l")
    text = (
        "{.reg .b32 far, count; mapa.shared::cluster.u32 far, %0, %1; mapa.shared::cluster.u32 count, %3, %1; "
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{bits} [far], %2, [count];}}"
    )
    send = ptx.asm(text, (), ['"r"(tl_shared(target))', '"r"(rank)', f'"{constraint}"(value)', _AT])
    return ptx.function("tl_send", f"void* target, int rank, {word} value, {_MBARRIER}", [send])


def half_add(dtype: ir.DType) -> str:
    text = f"atom.add.noftz.{'f16' if dtype == ir.FLOAT16 else 'bf16'} %0, [%1], %2;"
    body = [f"tl_{dtype} old;", ptx.asm(text, ['"=h"(old.bits)'], ['"l"(target)', '"h"(value.bits)']), "return old;"]
    return ptx.function("tl_atomic_add", f"tl_{dtype}* target, tl_{dtype} value", body, f"tl_{dtype}")


def narrow_arithmetic(op: str, dtype: ir.DType) -> str:
    """With a rounding mode named, ptxas fuses nothing, so the bits are those of the other targets."""
    text = f"{op}.rn.{'f16' if dtype == ir.FLOAT16 else 'bf16'} %0, %1, %2;"
    body = [f"tl_{dtype} result;", f'asm("{text}" : "=h"(result.bits) : "h"(a.bits), "h"(b.bits));', "return result;"]
    return ptx.function(f"tl_{op}", f"tl_{dtype} a, tl_{dtype} b", body, f"tl_{dtype}")


def wide_add(dtype: ir.DType, count: int) -> ir.Operation:
    """Adds `count` neighbours at once. Halves go in pairs, a word each."""
    words = count * dtype.bits // 32
    kind = {"float32": "f32", "float16": "f16x2", "bfloat16": "bf16x2"}[dtype]
    word, constraint, flush = ("float", "f", "") if dtype == ir.FLOAT32 else ("unsigned", "r", ".noftz")
    vector, values = (f".v{words}", ptx.operands(1, words)) if words > 1 else ("", "%1")
    inputs = ['"l"(__cvta_generic_to_global(target))', *ptx.registers(constraint, "words", words)]
    return ptx.operation(
        f"tl_add_{dtype}x{count}",
        "void* target, const void* values",
        f"const {word}* words = (const {word}*)values;",
        ptx.asm(f"red.global.add{flush}{vector}.{kind} [%0], {values};", (), inputs),
    )


def conversions(dtype: ir.DType, capability: int) -> str | None:
    """`Printer.conversions` by the `cvt` instruction, where the architecture has one for `dtype`."""
    if dtype == ir.FLOAT16:
        widen = ["float wide;", 'asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));', "return wide;"]
        narrow = "cvt.rn.f16.f32 %0, %1;"
    elif dtype == ir.BFLOAT16 and capability >= 80:
        widen, narrow = ["return __uint_as_float(unsigned(value.bits) << 16);"], "cvt.rn.bf16.f32 %0, %1;"
    elif dtype in (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2) and capability >= 89:
        pair = "e4m3x2" if dtype == ir.FLOAT8_E4M3 else "e5m2x2"
        text = (
            f"{{.reg .b32 two; .reg .b16 low, high; cvt.rn.f16x2.{pair} two, %1; "
            "mov.b32 {low, high}, two; cvt.f32.f16 %0, low;}"
        )
        widen = ["float wide;", f'asm("{text}"', '    : "=f"(wide) : "h"((unsigned short)value.bits));', "return wide;"]
        narrow = f"cvt.rn.satfinite.{pair}.f32 %0, 0f00000000, %1;"
    else:
        return None
    bits = "bits" if dtype.bits == 16 else "(unsigned char)bits"
    body = ["unsigned short bits;", f'asm("{narrow}" : "=h"(bits) : "f"(value));', f"return {{{bits}}};"]
    widening = ptx.function("tl_widen", f"tl_{dtype} value", widen, "float")
    narrowing = ptx.function(f"tl_to_{dtype}", "float value", body, f"tl_{dtype}")
    return f"{widening}\n{narrowing}"
