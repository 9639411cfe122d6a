"""Programs written against release a402854 keep working: all that was true of it still is."""

import pytest

from tests.release.surface import PARTS, RELEASED


@pytest.mark.parametrize("part", PARTS)
def test_every_released_fact_still_holds(part, tmp_path):
    released = (RELEASED / f"{part.__name__}.txt").read_text().splitlines()
    now = set(part(tmp_path))
    assert released
    assert [fact for fact in released if fact not in now] == []
