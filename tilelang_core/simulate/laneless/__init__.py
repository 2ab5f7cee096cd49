"""The simulator of chips without lanes: cores whose pipes run side by side, ordered only by flags."""

from tilelang_core.simulate.laneless.machine import PipeFindings, run

__all__ = ["PipeFindings", "run"]
