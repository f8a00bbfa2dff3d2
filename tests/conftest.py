import compileall
import gc
import itertools
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import tapeduck
from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import blank_archive, corpus
from tests.support.forked import run_python
from tests.support.gateway import Gateway
from tests.support.processes import TAPEDUCK, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


_IN_MEMORY = Path("/dev/shm")
_ROOM_FOR_TESTS = 2 << 30


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        _compile_the_source()
        _keep_files_in_memory()


def _compile_the_source():
    """Where Python may not write bytecode, each of a thousand commands would compile it again."""
    for package in Path(tapeduck.__file__).parent.glob("*/__init__.py"):
        compileall.compile_dir(package.parent, quiet=1)
    compileall.compile_dir(Path(tapeduck.__file__).parent, maxlevels=0, quiet=1)


def _keep_files_in_memory():
    """Or each of the archive's many syncs would wait for the disk. `--basetemp` chooses another place."""
    if os.access(_IN_MEMORY, os.W_OK) and shutil.disk_usage(_IN_MEMORY).free > _ROOM_FOR_TESTS:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_IN_MEMORY))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the SDKs' imports make lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The page's tests hold the longest, which would leave the other workers idle if it came last."""
    items.sort(key=lambda item: item.path.parent.name != "ui")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests spend their time waiting for a server."""
    return (os.cpu_count() or 1) + 1


@pytest.fixture(scope="session", autouse=True)
def _blank_archives():
    blank_archive.copy_from_now_on()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with none of the developer's settings or keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # or every client loads authorities that loopback never needs
    for name in list(os.environ):
        if name.startswith(
            (
                "TAPEDUCK_",
                "OPENAI_",
                "ANTHROPIC_",
                "AZURE_",
                "GEMINI_",
                "GOOGLE_",
                "VERTEXAI_",
                "PYTEST_ADDOPTS",
            )
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def archive(own_folder):
    """./archive, which commands also use by default. `traffic.record` fills it."""
    return archive_for(load_config())


@pytest.fixture
def gateway():
    started = Gateway()
    yield started
    started.close()


@pytest.fixture
def run():
    """Runs a command, checks its exit status (unless that is None), and that it showed no traceback."""

    def run(*arguments, status=0, **options):
        done = run_python([*TAPEDUCK, *arguments], **options)
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in str(done.stderr), done.stderr
        return done

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a server command on a free port, such as start("serve", "--upstream", gateway.url)."""
    started, numbers = [], itertools.count()

    def start(*arguments, **options):
        started.append(Server([*arguments, "--port", 0], tmp_path / f"server-{next(numbers)}.log", **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


def _corpus(name):
    if not (corpus.FOLDER / name).exists() and os.environ.get("CI") != "true":
        pytest.skip(f"the corpus of real traffic is not at {corpus.FOLDER}")
    return corpus.read(name)


@pytest.fixture(scope="session")
def provider_exchanges():
    return _corpus("providers.jsonl.gz")


@pytest.fixture(scope="session")
def anthropic_exchanges():
    return _corpus("anthropic.jsonl.gz")


@pytest.fixture(scope="session")
def framework_runs():
    return {run["run"]: run for run in _corpus("frameworks.jsonl.gz")}


@pytest.fixture(scope="session")
def agent_conversations():
    return _corpus("conversations.jsonl.gz")


@pytest.fixture(scope="session")
def reply_pairs():
    return _corpus("replies.jsonl.gz")
