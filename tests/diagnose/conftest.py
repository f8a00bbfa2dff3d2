import pytest

from tests.diagnose.chats import Chats


@pytest.fixture
def chats():
    return Chats()


@pytest.fixture(params=[True, False], ids=["with an id", "without ids"])
def meta(request):
    return {"conversation": "c1"} if request.param else {}
