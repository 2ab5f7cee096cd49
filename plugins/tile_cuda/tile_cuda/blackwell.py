"""What the tables of `sm_100a` and `sm_103a` have beyond those of `sm_100` with TMA: tensor memory and its engines."""

from __future__ import annotations

from tile_cuda import columns, late_waits, tcgen05, tcgen05_scaled, tensor_memory
from tilelang_core.plugin import Chip, Engine, Pass, SyncRule

ARCHITECTURES = ("sm_100a", "sm_103a")

_MOVERS = (tensor_memory.LOAD_ENGINE, tensor_memory.STORE_ENGINE)
_ENGINES = (
    Engine(name=tcgen05.ENGINE, completion="signalled", role=tcgen05.ROLE, one_thread=True),
    *(Engine(name=name, completion="counted") for name in _MOVERS),
    Engine(name=columns.ENGINE),
)
_PASSES: tuple[Pass, ...] = (
    ("synchronise", columns.share_lanes),
    ("lower", tcgen05_scaled.copy_scales),
    ("lower", columns.allocate),
    ("lower", late_waits.drop_repeated),
)


def with_tensor_memory(chip: Chip, capability: int) -> Chip:
    (shared,) = chip.memories
    # Like `wgmma`, it reads shared memory through the asynchronous proxy.
    rules = [rule.model_copy(update={"then": tcgen05.ENGINE}) for rule in chip.sync_rules if _is_before_wgmma(rule)]
    for then in (tcgen05.ENGINE, columns.ENGINE):
        rules += [SyncRule(first=name, then=then, fence=tensor_memory.FENCE) for name in _MOVERS]
    rules.append(SyncRule(first=tcgen05.ENGINE, then=tcgen05.ENGINE, in_order=True))
    additions = {
        "memories": (shared.model_copy(update={"reserved": columns.reserved_bytes}), tensor_memory.MEMORY),
        "engines": (*chip.engines, *_ENGINES),
        "matrix_instructions": (*tcgen05.instructions(capability), *chip.matrix_instructions),
        "scaled_instructions": tuple(tcgen05_scaled.instructions()),
        "copy_instructions": (*chip.copy_instructions, tensor_memory.LOAD, tensor_memory.STORE),
        "sync_rules": (*chip.sync_rules, *rules),
        "passes": (*chip.passes, *_PASSES),
    }
    return Chip(**{**dict(chip), **additions})


def _is_before_wgmma(rule: SyncRule) -> bool:
    return rule.then == "wgmma" and rule.fence is not None
