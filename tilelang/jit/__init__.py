"""`tilelang.jit` is both the decorator and this module."""

import sys
import types

from tilelang.jit import adapter
from tilelang_core.runtime.jit import JITImpl, jit
from tilelang_core.runtime.kernel import JITKernel, compile, par_compile

__all__ = ["JITImpl", "JITKernel", "adapter", "compile", "jit", "par_compile"]


class _CallableModule(types.ModuleType):
    __call__ = staticmethod(jit)


sys.modules[__name__].__class__ = _CallableModule
