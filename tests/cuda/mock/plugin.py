"""Runs tests on the mock: `pytest -p cuda.mock.plugin tests/cuda`."""

import pytest

from cuda.mock import driver
from cuda.mock.install import install

install()


@pytest.fixture(autouse=True)
def healthy_devices():
    """Fails a test whose kernels fail, even if it never waits for them, and spares the tests after it."""
    driver.seed(0)
    yield
    assert not driver.recover(), driver.last_failure()
