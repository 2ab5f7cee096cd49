from tilelang_core.runtime.compare import torch_assert_close
from tilelang_core.runtime.supply import TensorSupplyType, get_tensor_supply

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]
