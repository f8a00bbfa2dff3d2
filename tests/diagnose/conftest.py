import logging

import pytest

from tests.diagnose.chats import Chats


@pytest.fixture(autouse=True)
def no_check_fails(caplog):
    """A check that raises is only logged, so as to spare the other calls."""
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []


@pytest.fixture
def chats():
    return Chats()


@pytest.fixture(params=[True, False], ids=["with an id", "without ids"])
def meta(request):
    return {"conversation": "c1"} if request.param else {}
