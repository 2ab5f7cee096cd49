"""The plain row kernels, on rows that one block cannot hold, or that start anywhere."""

from __future__ import annotations

import dataclasses

from benchmarks import plain
from benchmarks.work import tiles

_TILES = tiles("bm threads", (1, 128), (1, 256), (1, 512))

WORKS = [
    dataclasses.replace(work, family=f"{work.family}_long", tiles=_TILES)
    for work in (
        plain.softmax(2048, 50257),
        plain.softmax(256, 131072),
        plain.softmax(8192, 5003),
        plain.add_layer_norm(512, 65536),
        plain.add_layer_norm(2048, 20001),
    )
]
