import os
import subprocess
import sys

import pytest


@pytest.fixture
def run_pytest(tmp_path):
    """Runs pytest in the test's folder, as a project that has installed tapeduck would."""

    def run(*arguments, status=0, env=None):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:langsmith_plugin",
        ]
        command += ["--basetemp", tmp_path / "inner", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
