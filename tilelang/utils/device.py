from tilelang_core.runtime.devices import get_current_device

__all__ = ["get_current_device"]
