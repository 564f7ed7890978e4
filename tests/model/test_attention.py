"""Attention in plain PyTorch. tests/gpu has the kernels."""

import pytest

from loftshard.kernels.attention import blockwise
from loftshard.model.attention import attend
from tests.support.attention import compare, segments_of


@pytest.mark.parametrize("lengths", [(12, 12), (5, 1, 6, 9, 3)])
@pytest.mark.parametrize("window", [None, 2, 4, 9, 50])
@pytest.mark.parametrize(("softcap", "sinks"), [(None, False), (1.5, False), (None, True), (1.5, True)])
def test_examples_windows_caps_and_sinks_match_float64(monkeypatch, lengths, window, softcap, sinks):
    monkeypatch.setattr(blockwise, "BLOCK", 5)
    segments = segments_of(lengths, window)

    def in_two_rows(query, key, value, sinks):
        by_row = (part.unflatten(0, (2, -1)).transpose(1, 2) for part in (query, key, value))
        return attend(*by_row, segments, 8**-0.5, softcap, sinks).flatten(0, 1)

    # Grouped heads, and values of another width than the keys.
    errors = compare(in_two_rows, [(4, 8), (2, 8), (2, 6)], segments, softcap, sinks)
    assert all(value < 1e-6 for value in errors), errors
