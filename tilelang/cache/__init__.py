from tilelang_core.runtime.cache import clear_cache, disable_cache, enable_cache, is_cache_enabled

__all__ = ["clear_cache", "disable_cache", "enable_cache", "is_cache_enabled"]
