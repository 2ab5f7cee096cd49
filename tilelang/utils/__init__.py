from tilelang.utils import device, target, tensor
from tilelang.utils.target import determine_target
from tilelang.utils.tensor import TensorSupplyType, torch_assert_close

__all__ = ["TensorSupplyType", "determine_target", "device", "target", "tensor", "torch_assert_close"]
