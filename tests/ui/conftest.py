import itertools
import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from aiohttp import web

from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import traffic
from tests.support.gateway import Gateway
from tests.support.processes import TAPEDUCK, Server
from tests.ui.support import shop


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """The page over the shop's archive, with one run. No test changes it."""
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in list(os.environ):
            if name.startswith(("TAPEDUCK_", "OPENAI_")):
                patch.delenv(name)
        patch.setenv("no_proxy", "*")
        archive, calls = archive_for(load_config()), shop()
        traffic.record(archive, itertools.chain(*calls.values()))
        run_id = _replay(calls)
        server = Server(["ui", "--port", 0], folder / "ui.log")
    yield SimpleNamespace(server=server, archive=archive, calls=calls, run_id=run_id)
    assert server.stop() == 0
    assert "Traceback" not in server.log, server.log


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

    gateway = Gateway()
    gateway.answer = answer
    try:
        flags = ["--upstream", gateway.url, "--control-upstream", gateway.url, "--control", "--gate", "0.05"]
        command = [
            *TAPEDUCK,
            "replay",
            "--model",
            "small",
            "--since",
            "2026-01-01",
            "--format",
            "json",
            *flags,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["run_id"]
    finally:
        gateway.close()
