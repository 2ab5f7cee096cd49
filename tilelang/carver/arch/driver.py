from tilelang_core.runtime.devices import core_count as get_num_sms

__all__ = ["get_num_sms"]
