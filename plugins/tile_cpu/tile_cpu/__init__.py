"""The CPU backend of TileLang. It has no public names: kernels reach it through `target="cpu"`."""
