"""Derives the program that computes a program's gradients, by reverse-mode differentiation of its tiles.

| Module | Job |
|---|---|
| `flow` | A launch as values that never change, in which nothing is lost by being overwritten |
| `lift`, `subset`, `jumps`, `refills`, `hazards` | From IR to a flow, or a refusal |
| `softmax`, `weights`, `guards` | Take a maximum that only keeps numbers in range out of the gradient's way |
| `activity`, `reverse`, `rules` | What needs a gradient, the reverse sweep, and the derivative of each operator |
| `owners`, `launches` | Which store to a tensor counts, and how the gradients of its reads are summed |
| `saving`, `arrange/` | What the forward call keeps, and how the sweep is cut into fast launches |
| `build`, `simplify`, `space` | Make and tidy flows, and answer questions about indices |
| `emit`, `whole_tensors`, `replay`, `program` | From flows back to IR, launch by launch |
"""

from tilelang_core.transforms.gradient.flow import Underivable
from tilelang_core.transforms.gradient.program import (
    AND,
    derive,
    is_differentiable,
    values_read,
    without_repeats,
    worth_saving,
)
from tilelang_core.transforms.gradient.replay import on
from tilelang_core.transforms.gradient.saving import KEPT, Saved, keeping

__all__ = [
    "AND",
    "KEPT",
    "Saved",
    "Underivable",
    "derive",
    "is_differentiable",
    "keeping",
    "on",
    "values_read",
    "without_repeats",
    "worth_saving",
]
