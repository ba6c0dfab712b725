import pytest

from tests.distributed.launch import stop_all


@pytest.fixture(autouse=True, scope="package")
def _no_rank_outlives_the_tests():
    yield
    stop_all()
