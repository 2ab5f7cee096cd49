"""Random programs agree with `reference`. They come in batches, which workers share."""

import functools

import pytest

from tile_conformance import crashes
from tile_conformance.plugin import subject
from tile_conformance.programs.compare import Search

BATCH = 10
SETTINGS = subject().settings


@pytest.mark.parametrize("first", range(0, SETTINGS.programs, BATCH))
def test_random_programs(trial, request, first):
    search = Search(trial, functools.partial(crashes.leave_note, subject(), request.node.nodeid))
    failure = search.run(min(BATCH, SETTINGS.programs - first), SETTINGS.seed << 32 | first)
    request.node.user_properties.append(("programs", search.passed))
    if failure:
        pytest.fail(failure, pytrace=False)
