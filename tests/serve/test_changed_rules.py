"""Whichever process seals a call, the rules are those of the proxy that took it."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import openai

from tests.support.files import traces
from tests.support.processes import wait_for
from tests.support.traffic import user

RULES = {"TAPEDUCK_PRIVACY_REDACT": '["emails"]'}


def test_a_second_serve_with_other_rules_is_refused(start, run, gateway):
    start("serve", "--upstream", gateway.url)
    refused = run("serve", "--upstream", gateway.url, "--port", 0, env=RULES, status=2, timeout=30)
    assert "other [privacy] settings" in refused.stderr
    assert "emails" not in Path("archive/settings.json").read_text()


def test_calls_left_by_a_killed_serve_keep_its_rules(start, gateway, archive):
    first = start("serve", "--upstream", gateway.url, env=RULES)
    (archiver,) = wait_for(lambda: first.children("archiving"))
    os.kill(archiver, signal.SIGSTOP)
    with openai.OpenAI(base_url=first.base_url, api_key="k") as client:
        client.chat.completions.create(model="m", messages=[user("I am someone@example.com")])
    first.kill()
    with suppress(ProcessLookupError):
        os.kill(archiver, signal.SIGKILL)

    assert start("serve", "--upstream", gateway.url).stop() == 0

    assert [call.redacted for call in archive.calls()] == [True]
    assert traces(archive.folder.root, "someone") == []
