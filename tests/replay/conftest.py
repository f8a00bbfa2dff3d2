import json

import pytest

from tests.support.gateway import Gateway


@pytest.fixture
def other_gateway():
    started = Gateway()
    yield started
    started.close()


@pytest.fixture
def replay(run):
    """Runs the command, and returns its JSON report."""

    def replay(*arguments, **options):
        return json.loads(run("replay", *arguments, "--format", "json", **options).stdout)

    return replay
