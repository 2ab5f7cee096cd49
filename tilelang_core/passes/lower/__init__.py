"""From synchronised tile operations to the code of one thread."""

from __future__ import annotations

from tilelang_core.passes import copy_groups
from tilelang_core.passes.lower import (
    dead_code,
    flatten,
    hidden_vectors,
    instructions,
    loops,
    roles,
    scalars,
    vectorise,
)

TO_THREADS = (
    roles.split_roles,
    instructions.expand_instructions,
    loops.distribute_loops,
    hidden_vectors.expose_vectors,
    vectorise.vectorise,
    flatten.flatten,
    copy_groups.follow_marks,
    scalars.legalise,
    dead_code.remove_dead_code,
)
