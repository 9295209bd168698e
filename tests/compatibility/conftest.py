import pytest
from samples import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=RELEASES[1:], ids=lambda release: release.name)
def later_release(request):
    """After the first, which could not save a cache and whose library ABI is gone."""
    return request.param


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The folder in which Python keeps the libraries that it compiles."""
    monkeypatch.setenv("KVX_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store/v1"
