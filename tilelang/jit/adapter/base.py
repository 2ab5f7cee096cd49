"""Published libraries wrap this method on import, to keep their `out_idx` lists unmodified. Nothing calls it."""

from typing import Any

__all__ = ["BaseKernelAdapter"]


class BaseKernelAdapter:
    def _legalize_result_idx(self, result_idx: Any) -> Any:
        return result_idx
