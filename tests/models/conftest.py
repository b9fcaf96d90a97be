import pytest


@pytest.fixture(params=["compile", "device"])
def front_end(request):
    return request.param
