import pytest

from tests.support.fake_varlen import use_fake_varlen_backend


@pytest.fixture(scope="module", autouse=True)
def fake_varlen_backend():
    with use_fake_varlen_backend():
        yield
