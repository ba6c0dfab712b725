import pytest

from ckpt_callbacks._diff import fused


@pytest.fixture(params=["torch", "numba"])
def path(request, monkeypatch):
    """Force one of the two paths, whatever the size of the work."""
    if request.param == "numba":
        pytest.importorskip("numba")
    monkeypatch.setattr(fused, "worthwhile", lambda values: request.param == "numba")
    yield request.param
    assert None not in fused._kernels.values(), "numba fell back to torch"
