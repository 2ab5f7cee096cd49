from tilelang_core.runtime.autotune import AutoTuner, autotune
from tilelang_core.runtime.trials import set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]
