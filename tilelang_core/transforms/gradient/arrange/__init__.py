"""Arranges a reverse sweep into launches that run fast. Nothing here changes a gradient beyond rounding.

| Module | Job |
|---|---|
| `pieces` | The order of the steps, and their result: flows with a grid each |
| `indexing` | Makes blocks count upwards, and turns tests of a loop's index into its bounds |
| `merge` | Joins writes to the same elements |
| `exchange` | Gives a sum across blocks a launch of its own, in which a loop and an axis of the grid change places |
| `handover` | Passes tiles from one launch to a later one |
| `sums`, `walk` | Keep a sum in registers through a loop, and give each block many turns where all add to one place |
| `grids` | Puts a piece's axes on a launch's three, within their limits |
| `operands` | Turns and places the operands of products as matrix units want them |
| `sizes`, `resize`, `axes`, `linear` | Choose new sizes for tiles, and change them |
"""
