import pytest


@pytest.fixture(autouse=True)
def always_fresh_dynamo(fresh_dynamo):
    pass
