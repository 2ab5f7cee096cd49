from tilelang.carver import arch

__all__ = ["arch"]
