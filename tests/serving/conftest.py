import pytest

from tests.serving.server import Server


@pytest.fixture(scope="session")
def process(world):
    server = Server(world / "actor")
    yield server
    server.kill()


@pytest.fixture
def server(process, world):
    """As if it had just been started for the world's actor."""
    process.restart(world / "actor")
    return process
