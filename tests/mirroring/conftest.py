import pytest

from support.mirroring import Sources


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("source"))


@pytest.fixture
def _two_sources(hub, files):
    for name in "ba":
        hub.add_repo(f"org/{name}", files())
