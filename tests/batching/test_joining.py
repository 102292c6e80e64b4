import pytest

from shoal.batching.joining import nearest_in_length
from shoal.tasks.limits import FeedLimits

LENGTHS = [10, 30, 9, 10, 9, 10]


@pytest.mark.parametrize(
    ("limits", "places"),
    [
        (FeedLimits(512, may_pad=lambda: True), {0, 2, 3, 5}),
        (FeedLimits(512), {0, 3, 5}),
        (FeedLimits(20, may_pad=lambda: True), {0, 3}),
        (FeedLimits(1, may_pad=lambda: True), {0}),
        (FeedLimits(512, rows=1, may_pad=lambda: True), {0}),
    ],
    ids=["padding", "no padding", "little room", "rows mix", "fixed batch"],
)
def test_the_oldest_text_runs_and_only_old_ones_are_padded_to_join_it(limits, places):
    assert nearest_in_length(LENGTHS, limits) == places
