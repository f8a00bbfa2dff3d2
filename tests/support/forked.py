"""Runs a command in a process forked from one that has done the imports, which saves most of its time."""

import functools
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tapeduck
from tapeduck.cli.main import main


@functools.cache
def _forks():
    forks = multiprocessing.get_context("forkserver")
    ours = [module.name for module in pkgutil.walk_packages(tapeduck.__path__, "tapeduck.")]
    ours.remove("tapeduck.__main__")
    forks.set_forkserver_preload([*ours, "openai.resources", "jsonschema", "genai_prices.data"])
    return forks


def run_forked(arguments, text):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _forks().Process(target=_command, args=(arguments, dict(os.environ), outputs))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        stdout, stderr = (path.read_text("utf-8") if text else path.read_bytes() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _command(arguments, environment, outputs):
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["tapeduck", *arguments]
    main()
