"""The kernel language: `import tilelang.language as T`."""

# ruff: noqa: F401

from typing import Any as _Any

from tilelang._compat import hints as _hints
from tilelang._compat import tvm_bridge as _tvm_bridge
from tilelang._compat import unread as _unread
from tilelang._compat.hints import WSID, WSSyncKind
from tilelang._compat.spellings import (
    Let,
    Var,
    align_up,
    alloc_buffer,
    buffer_store,
    call_intrin,
    tvm_access_ptr,
    tvm_storage_sync,
    type_annotation,
)
from tilelang._compat.tile_scheduler import PersistentTileScheduler
from tilelang.language import dtypes, fp8
from tilelang_core.ir import Program as _Program
from tilelang_core.language import bits as _bits
from tilelang_core.language import debugging as _debugging
from tilelang_core.language import diagnostics as _diagnostics
from tilelang_core.language import dtypes as _dtypes
from tilelang_core.language import kernel as _kernel
from tilelang_core.language import maths as _maths
from tilelang_core.language import missing as _missing
from tilelang_core.language import scalars as _scalars
from tilelang_core.language import values as _values
from tilelang_core.language import wide_access as _wide
from tilelang_core.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exch,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from tilelang_core.language.barriers import (
    alloc_barrier,
    alloc_cluster_barrier,
    get_warp_group_idx,
    mbarrier_arrive,
    mbarrier_wait_parity,
    named_barrier_arrive,
    shuffle_elect,
    ws,
)
from tilelang_core.language.bits import clz, popcount
from tilelang_core.language.block_scales import gemm_blockscaled
from tilelang_core.language.block_scales import gemm_blockscaled as mma_gemm_blockscaled
from tilelang_core.language.clusters import (
    ClusterKernel,
    block_rank_in_cluster,
    cluster_arrive,
    cluster_arrive_relaxed,
    cluster_sync,
    cluster_wait,
    copy_cluster,
    get_cluster_id,
    get_cluster_size,
    pdl_sync,
    pdl_trigger,
)
from tilelang_core.language.combiners import associative_reduce, associative_scan
from tilelang_core.language.control import Else, If, Then, While
from tilelang_core.language.copies import (
    async_copy,
    clear,
    copy,
    fill,
    im2col,
    ptx_commit_group,
    ptx_wait_group,
    transpose,
)
from tilelang_core.language.debugging import assume, device_assert
from tilelang_core.language.extents import get_block_bindings, get_block_extent, get_block_extents, get_thread_extents
from tilelang_core.language.functions import macro, prim_func
from tilelang_core.language.kernel import (
    Kernel,
    annotate_compile_flags,
    annotate_layout,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    annotate_safe_value,
    func_attr,
    import_source,
    use_swizzle,
)
from tilelang_core.language.layouts import Fragment, Layout
from tilelang_core.language.loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    loop_break,
    parallel,
    serial,
    thread_binding,
    unroll,
    vectorized,
)
from tilelang_core.language.maths import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clamp_symmetric,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    fast_rcp,
    floor,
    fma,
    fma2,
    fmod,
    fmul,
    hypot,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
    isfinite,
    isinf,
    isnan,
    ldexp,
    log,
    log1p,
    log2,
    log10,
    nearbyint,
    nextafter,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from tilelang_core.language.matrices import GemmWarpPolicy, dp4a, gemm
from tilelang_core.language.memory import (
    access_ptr,
    address_of,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
    make_tensor,
    reshape,
    view,
)
from tilelang_core.language.parameters import Ref, StridedTensor, Tensor, const, dynamic
from tilelang_core.language.random_numbers import random_bits, random_normal, random_uniform
from tilelang_core.language.ranking import reduce_argmax, reduce_argmin, sort, topk
from tilelang_core.language.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from tilelang_core.language.reductions import (
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tilelang_core.language.scalars import (
    And,
    Cast,
    Not,
    Or,
    Select,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceildiv,
    clamp,
    evaluate,
    floordiv,
    floormod,
    if_then_else,
    index_to_coordinates,
    infinity,
    max_value,
    min_value,
    reinterpret,
    shift_left,
    shift_right,
    truncdiv,
    truncmod,
)
from tilelang_core.language.sparse import gemm_sp, wgmma_gemm_sp
from tilelang_core.language.threads import (
    attr,
    call_extern,
    comm_reducer,
    get_block_binding,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_warp_idx,
    rng_init,
    rng_rand,
    rng_rand_float,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_grid,
    sync_threads,
    sync_warp,
    thread_return,
    tvm_thread_allreduce,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilelang_core.language.vectors import Broadcast, Ramp, Shuffle, abs2, add2, extract_lane, max2, min2, mul2, sub2
from tilelang_core.language.votes import (
    activemask,
    all_of,
    all_sync,
    any_of,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
)

dtype = _dtypes.DataType
bool = dtype("bool")
int4 = dtype("int4")
int8 = dtype("int8")
int16 = short = dtype("int16")
int32 = int = dtype("int32")
int64 = long = dtype("int64")
uint4 = dtype("uint4")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = uint = dtype("uint32")
uint64 = dtype("uint64")
float16 = half = dtype("float16")
bfloat16 = dtype("bfloat16")
float32 = float = dtype("float32")
tfloat32 = dtype("tfloat32")
float64 = double = dtype("float64")
float8_e4m3 = dtype("float8_e4m3")
float8_e4m3fn = dtype("float8_e4m3fn")
float8_e4m3fnuz = dtype("float8_e4m3fnuz")
float8_e5m2 = dtype("float8_e5m2")
float8_e5m2fnuz = dtype("float8_e5m2fnuz")
float8_e8m0fnu = dtype("float8_e8m0fnu")
float4_e2m1fn = dtype("float4_e2m1fn")
float4_e2m1_unpacked = float4_e2m1fn
handle = ptr = dtype("handle")

abs = fabs = _scalars.absolute
likely = meta_var = _scalars.unchanged
max = Max = _scalars.maximum
min = Min = _scalars.minimum
pow = _values.power
print = _debugging.print_value
round = _maths.rounded

__exp, __exp10, __log, __log2, __log10 = map(_maths.approximate, ("exp", "exp10", "log", "log2", "log10"))
__sin, __cos, __tan = map(_maths.approximate, ("sin", "cos", "tan"))
__ffs, __fns, __ldg = _bits.first_set, _bits.nth_set, _wide.read_only
ldg32, ldg64, ldg128, ldg256 = (_wide.loader("global", _width) for _width in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_wide.storer("global", _width) for _width in (32, 64, 128, 256))
lds32, lds64, lds128 = (_wide.loader("shared", _width) for _width in (32, 64, 128))
sts32, sts64, sts128 = (_wide.storer("shared", _width) for _width in (32, 64, 128))

annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = _kernel.register_hint
disable_warp_group_reg_alloc = no_set_max_nreg = _kernel.register_hint

sblock = block = ws_op = _hints.scope
reads = writes = sblock_attr = block_attr = annotate_l2_hit_ratio = annotate_restrict_buffers = _hints.ignored
annotate_ws_schedule = annotate_ws_pipeline_depth = _hints.ignored
WSSchedule = WSRole = WSPipeline = WSScope = WSSync = WSOpRef = _hints.Schedule

Buffer = FragmentBuffer = LocalBuffer = SharedBuffer = Tensor
FloorDiv, FloorMod = floordiv, floormod
PrimExpr, PrimFunc = _values.Value, _Program
Serial, Unroll, Vectorized = serial, unroll, vectorized
WarpSpecialize = ws
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
c2d_im2col = im2col
call_pure_extern = call_extern
cdiv = ceildiv
get_warp_idx_sync = get_warp_idx
tvm_warp_activemask = activemask
let = Let
symbolic = dynamic

_tvm_bridge.install()
_unread.note_hints_of(globals())


@_diagnostics.user_facing
def __getattr__(name: str) -> _Any:
    return _dtypes.vector_named(name) or _missing.resolve(name, globals())
