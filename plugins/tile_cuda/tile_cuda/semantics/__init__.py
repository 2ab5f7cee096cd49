"""What CUDA's instructions mean, for the simulator.

All of it follows the PTX manual and none of it the compiler's tables, so that a wrong row gives a wrong result.
"""

from tile_cuda.semantics import conversions, copies, matrices, reductions, tensor_memory, warpgroups
from tilelang_core.simulate.semantics import Semantics

SEMANTICS = Semantics()
for _pattern, _meaning in {
    **conversions.MEANINGS,
    **copies.MEANINGS,
    **matrices.MEANINGS,
    **reductions.MEANINGS,
    **tensor_memory.MEANINGS,
    **warpgroups.MEANINGS,
}.items():
    SEMANTICS.means(_pattern)(_meaning)
