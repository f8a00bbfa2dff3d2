"""Running a command in this process, which saves the second that a new one takes to start."""

import pytest
from click.testing import CliRunner

from tapeduck.cli.main import cli


def tapeduck(*arguments, raises=None, env=None):
    """With `raises`, the command must end in that error, which is then the result's `exception`."""
    done = CliRunner().invoke(cli, list(map(str, arguments)), env=env)
    if raises is None and done.exception:
        raise done.exception
    if raises and not isinstance(done.exception, raises):
        pytest.fail(f"expected {raises.__name__}, and got {done.exception!r}")
    return done
