"""The printer for C-family languages, which plugins specialise. Part of the plugin API."""

from tilelang_core.emit import library
from tilelang_core.emit.expressions import string_literal
from tilelang_core.emit.statements import Printer

__all__ = ["Printer", "library", "string_literal"]
