"""The largest few of each row, and whole rows in order: with the tile operations, and written out."""

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-2, -1])
def topk(M, N, k, bm, threads):
    @T.prim_func
    def main(X: T.Tensor((M, N), "float32"), Values: T.Tensor((M, k), "float32"), Places: T.Tensor((M, k), "int32")):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as tile:
            rows = slice(tile * bm, (tile + 1) * bm)
            T.topk(X[rows, :], k, Values[rows, :], Places[rows, :])

    return main


@tilelang.jit(out_idx=[-2, -1])
def topk_by_hand(M, N, k, bm, threads):
    @T.prim_func
    def main(X: T.Tensor((M, N), "float32"), Values: T.Tensor((M, k), "float32"), Places: T.Tensor((M, k), "int32")):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as tile:
            x, tied = T.alloc_fragment((bm, N), "float32"), T.alloc_fragment((bm, N), "int32")
            best, first = T.alloc_fragment((bm,), "float32"), T.alloc_fragment((bm,), "int32")
            T.copy(X[tile * bm, 0], x)
            for place in T.serial(k):
                T.reduce_max(x, best, dim=1)
                for i, j in T.Parallel(bm, N):
                    tied[i, j] = T.if_then_else(x[i, j] == best[i], j, N)
                T.reduce_min(tied, first, dim=1)
                for i, j in T.Parallel(bm, N):
                    x[i, j] = T.if_then_else(j == first[i], -T.infinity("float32"), x[i, j])
                for i in T.Parallel(bm):
                    Values[tile * bm + i, place] = best[i]
                    Places[tile * bm + i, place] = first[i]

    return main


@tilelang.jit(out_idx=[-2, -1])
def sort(M, N, bm, threads):
    @T.prim_func
    def main(X: T.Tensor((M, N), "float32"), Values: T.Tensor((M, N), "float32"), Places: T.Tensor((M, N), "int32")):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as tile:
            rows = slice(tile * bm, (tile + 1) * bm)
            T.sort(X[rows, :], Values[rows, :], Places[rows, :], descending=True)

    return main


@tilelang.jit(out_idx=[-2, -1])
def sort_by_hand(M, N, bm, threads):
    """A bitonic network in shared memory. N is a power of two."""

    @T.prim_func
    def main(X: T.Tensor((M, N), "float32"), Values: T.Tensor((M, N), "float32"), Places: T.Tensor((M, N), "int32")):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as tile:
            x, places = T.alloc_shared((bm, N), "float32"), T.alloc_shared((bm, N), "int32")
            T.copy(X[tile * bm, 0], x)
            for i, j in T.Parallel(bm, N):
                places[i, j] = j
            for run, gap in [(2 << a, 1 << b) for a in range(N.bit_length() - 1) for b in range(a, -1, -1)]:
                for i, j in T.Parallel(bm, N // 2):
                    low = j // gap * 2 * gap + j % gap
                    a, b = x[i, low], x[i, low + gap]
                    if (a < b) == (low // run % 2 == 0):
                        place = places[i, low]
                        x[i, low], x[i, low + gap] = b, a
                        places[i, low] = places[i, low + gap]
                        places[i, low + gap] = place
            T.copy(x, Values[tile * bm, 0])
            T.copy(places, Places[tile * bm, 0])

    return main
