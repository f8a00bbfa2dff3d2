import itertools
import json
import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from playwright.sync_api import sync_playwright

from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import traffic
from tests.support.forked import run_python
from tests.support.gateway import Gateway
from tests.support.processes import TAPEDUCK, Server
from tests.ui import agents
from tests.ui.support import shop

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
_UNUSED_FEATURES = [
    # This list takes the place of Playwright's own, so it repeats what matters of that.
    "AimEnabled,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,LensOverlay",
    "MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,PreconnectToSearch",
    # The browser's own toolbar, and new processes and frames for each page, cost more than the pages do.
    "InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIOmniboxPopup",
    "ProactivelySwapBrowsingInstance,RenderDocument,SpareRendererForSitePerProcess,WebUIReloadButton",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        flags = [*_OFFLINE, "--disable-gpu", f"--disable-features={','.join(_UNUSED_FEATURES)}"]
        started = playwright.chromium.launch(executable_path=path, args=flags)
        yield started
        started.close()


@contextmanager
def _inside(folder):
    """With none of the developer's settings or keys."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in list(os.environ):
            if name.startswith(("TAPEDUCK_", "OPENAI_", "ANTHROPIC_")):
                patch.delenv(name)
        patch.setenv("no_proxy", "*")
        yield archive_for(load_config())


def _served(server, **about):
    yield SimpleNamespace(server=server, **about)
    assert server.stop() == 0
    assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """The page over the shop's archive, with one run. No test changes it."""
    folder, calls = tmp_path_factory.mktemp("site"), shop()
    with _inside(folder) as archive:
        traffic.record(archive, itertools.chain(*calls.values()))
        run_id = _replay(calls)
        server = Server(["ui", "--port", 0], folder / "ui.log")
    yield from _served(server, archive=archive, calls=calls, run_id=run_id)


@pytest.fixture(scope="package")
def agent_site(tmp_path_factory):
    """The page over agents' traffic, with a graded run of two candidates. No test changes it."""
    folder, exchanges, linked = tmp_path_factory.mktemp("agents"), agents.agents(), agents.delegation()
    with _inside(folder) as archive:
        agents.record_linked(archive.folder.root, linked.values())
        traffic.record(archive, itertools.chain(*exchanges.values(), agents.refunds()))
        run_id = _graded_replay(folder)
        server = Server(["ui", "--port", 0], folder / "ui.log")
    ids = {name: [one.call_id for one in group] for name, group in exchanges.items()}
    ids |= {name: call.call_id for name, call in linked.items()}
    yield from _served(
        server, archive=archive, ids=ids, run_id=run_id, flags=["--archive", archive.folder.root]
    )


def _graded_replay(folder):
    """`steady` answers as recorded. `rash` gets amounts, tools and days wrong."""

    async def answer(request, seen):
        number = int(seen.json["messages"][0]["content"].split()[-1])
        reply = agents.refund_reply(number, is_rash=seen.json["model"] == "rash")
        return web.json_response(traffic.completion(reply, seen.json["model"]))

    grader = folder / "grades.py"
    grader.write_text("def modest(call, reply):\n    return '1200' not in str(reply.tool_calls)\n")
    flags = ["--model", "steady", "--model", "rash", "--user", "refunds", "--grade", f"{grader}:modest"]
    return _run_id(answer, *flags, "--gate", "0.12", "--gate-on", "worse", "--no-control")


def _run_id(answer, *flags, has_control=False):
    gateway = Gateway()
    gateway.answer = answer
    try:
        places = ["--upstream", gateway.url, *["--control-upstream", gateway.url] * has_control]
        command = [*TAPEDUCK, "replay", "--format", "json", *places, *flags]
        done = run_python(command)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["run_id"]
    finally:
        gateway.close()


def _replay(calls):
    """The model `small` gets a price wrong, rewords a reply, and garbles the fillers."""
    recorded = {
        json.dumps(json.loads(one.request)["messages"]): json.loads(one.chunks[0])["choices"][0]["message"]
        for name, group in calls.items()
        if name not in ("failed", "binary")
        for one in group
    }

    async def answer(request, seen):
        reply = dict(recorded.get(json.dumps(seen.json["messages"]), traffic.assistant("Hello.")))
        if seen.json["model"] == "small" and reply["content"]:
            for old, new in (("120", "1200"), ("On its way", "It is on its way"), ("Hello.", "<b>Eh?</b>")):
                reply["content"] = reply["content"].replace(old, new)
        return web.json_response(traffic.completion(reply, seen.json["model"]))

    flags = ["--model", "small", "--since", "2026-01-01", "--control", "--gate", "0.05"]
    return _run_id(answer, *flags, has_control=True)
