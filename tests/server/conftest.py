import pytest

from tests.server.support import Server, clients  # noqa: F401


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`makespan serve` as it comes, shared by the tests that leave it running."""
    with Server(tmp_path_factory.mktemp("service"), "--write-classic-config") as running:
        yield running
