import pytest

from rlhf.rewards import endpoint


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(endpoint, "sleep", pauses.append)
    return pauses
