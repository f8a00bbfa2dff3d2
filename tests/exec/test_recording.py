import json
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

from tapeduck.config import Config
from tapeduck.exec.environment import find_routes, live_variables, played_variables
from tapeduck.proxy.routing import proxy_for
from tapeduck.store.selection import Selection
from tapeduck.wire.endpoints import route
from tests.exec.support import program, tag_in
from tests.support import messages, traffic


def test_both_sdks_calls_reach_their_earlier_upstreams_with_a_tag_and_the_commit(
    execute, gateway, archive, monkeypatch
):
    async def answer(request, seen):
        is_messages = seen.path.endswith("/messages")
        return web.json_response(messages.message("Hi.") if is_messages else traffic.completion("Hello."))

    gateway.answer = answer
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    root = gateway.url.removesuffix("/v1")
    monkeypatch.setenv("OPENAI_BASE_URL", gateway.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{root}/claude")
    monkeypatch.setenv("http_proxy", root)  # a call that went through it would have a whole URL for its path
    done = execute(
        *program("""
print(ask("Hi", {"X-Tapeduck-Tags": "team=shop"}))
post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", model="claude-haiku-4-5", messages=[])
sys.exit(7)"""),
        status=7,
    )
    assert done.out == "Hello.\n"
    assert "recorded 2 calls, cost $0.0001, no findings" in done.err
    assert [seen.path for seen in gateway.seen] == ["/v1/chat/completions", "/claude/v1/messages"]
    assert not any(name.lower().startswith(b"x-tapeduck") for name, _ in gateway.seen[0].headers)
    key, value = tag_in(done.err).split("=")
    calls = list(archive.calls(Selection(tags=[(key, value)])))
    assert [(call.endpoint, call.code_version) for call in calls] == [("chat", commit), ("messages", commit)]
    assert json.loads(calls[0].tags) == {"team": "shop", "exec": value}


def test_the_summary_names_findings_and_the_archive(execute, gateway):
    code = """
url, said = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"role": "user", "content": "Hi"}
post(url, model="own", messages=[said, {"role": "tool", "tool_call_id": "lost", "content": "42"}])"""
    done = execute("--upstream", gateway.url, "--archive", "my calls", *program(code))
    assert "findings: 1 " in done.err
    assert f"tapeduck check --tag {tag_in(done.err)} --archive 'my calls'" in done.err


def test_a_program_that_makes_no_call_is_told_where_to_find_the_url(execute, gateway):
    assert "no call was recorded. It must take" in execute("--upstream", gateway.url, "--", "true").err


def test_a_program_whose_call_was_refused_is_not_told_to_look_for_the_url(execute, gateway, monkeypatch):
    monkeypatch.setenv("TAPEDUCK_PROXY_TOKEN_ENV", "TOKEN")
    monkeypatch.setenv("TOKEN", "a-token-that-the-program-lacks")
    said = execute("--upstream", gateway.url, *program("ask('Hi')")).err
    assert ("though 1 request came" in said, "--intercept" in said) == (True, False)


def upstreams_of(environ, has_flag=False, **settings):
    """Where each SDK's calls end up."""
    routes = find_routes(Config(**settings), environ, has_flag=has_flag)
    given = live_variables(environ, "http://proxy", routes)
    names = [
        given[name].partition("/u/")[2].removesuffix("/v1")
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")
    ]
    return [routes.config.upstreams[name].url if name else routes.config.upstream for name in names]


def test_a_flag_beats_the_programs_variables_which_beat_the_config():
    homes = ["https://api.openai.com/v1", "https://api.anthropic.com/v1"]
    earlier = {"OPENAI_API_BASE": "http://a/v1/", "ANTHROPIC_BASE_URL": "http://b"}
    named = {"anthropic": {"url": "http://d/v1"}, "openai": {"url": "http://e/v1"}}
    assert upstreams_of({"OPENAI_BASE_URL": ""}) == homes
    assert upstreams_of(earlier) == ["http://a/v1", "http://b/v1"]
    assert upstreams_of(earlier, upstream="http://c/v1", upstreams=named) == ["http://a/v1", "http://b/v1"]
    assert upstreams_of({}, upstream="http://c/v1", upstreams=named) == ["http://e/v1", "http://d/v1"]
    assert upstreams_of(earlier, True, upstream="http://c/v1", upstreams=named) == ["http://c/v1"] * 2
    assert upstreams_of({}, True, upstream=homes[0]) == homes
    assert upstreams_of({}, upstream="http://c/v1") == ["http://c/v1", homes[1]]
    assert upstreams_of({}, upstream=homes[1]) == [homes[1]] * 2  # it also speaks Chat Completions


def test_each_variable_keeps_leading_where_it_did():
    earlier = {
        "AZURE_OPENAI_ENDPOINT": "http://a/",
        "AZURE_API_BASE": "http://b",
        "GEMINI_API_BASE": "http://c/google/v1alpha",
        "GEMINI_BASE_URL": "http://c/google",
        "GOOGLE_VERTEX_BASE_URL": "http://d",
    }
    routes = find_routes(Config(upstream="http://gateway/v1"), earlier, has_flag=True)
    given = live_variables(earlier, "", routes)

    def destination(variable):
        name, rest = route(given[variable])
        return routes.config.upstreams[name].url + rest

    assert {name: destination(name) for name in earlier} == {k: v.rstrip("/") for k, v in earlier.items()}
    assert destination("GOOGLE_GEMINI_BASE_URL") == "http://c/google"


def test_no_address_is_made_up_for_an_account_that_the_program_did_not_name():
    given = live_variables({}, "", find_routes(Config(), {}, has_flag=False))
    assert [name for name in given if "AZURE" in name or "VERTEX" in name or "KEY" in name] == []
    assert (given["OPENAI_BASE_URL"], given["GEMINI_API_BASE"]) == ("/v1", "/u/gemini/v1beta")


@pytest.mark.parametrize("earlier", [{}, {"OPENAI_API_BASE": ""}, {"OPENAI_API_BASE": "http://a/v1"}])
def test_openais_older_variable_is_redirected_only_for_a_program_that_has_it(earlier):
    live = live_variables(earlier, "http://proxy", find_routes(Config(), earlier, has_flag=False))
    for given in (live, played_variables(earlier, "http://proxy", [])):
        assert given.get("OPENAI_API_BASE") == ("http://proxy/v1" if any(earlier.values()) else None)


def test_the_programs_own_proxy_carries_the_upstream_leg_and_no_loopback_call():
    proxies = {"https": "proxy.example:3128", "no": ".inside.example"}
    assert proxy_for("https://gateway.example/v1", proxies) == "http://proxy.example:3128"
    assert proxy_for("https://llm.inside.example/v1", proxies) is None
    assert proxy_for("https://localhost/v1", proxies) is None


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        ([], 2, "Name the program"),
        (["--playback", "true"], 2, "took 'true' for its fixture"),
        (["--playback", "", "--", "true"], 2, "--playback is empty"),
        (["--playback", "gone.jsonl", "--", "true"], 2, "no file or folder"),
        (["--fork-at", 2, "--", "true"], 2, "--fork-at needs recordings"),
        (["--playback", "f", "--model", "m", "--", "true"], 2, "--model changes a fork"),
        (["--playback", "f", "--upstream", "http://127.0.0.1", "--", "true"], 2, "playback is offline"),
        (["--playback", "f", "--fork-at", 1, "--calibrate", "--", "true"], 2, "cannot be used with"),
        (
            ["--playback", "f", "--fork-at", 1, "--reply", "odd.json", "--", "true"],
            2,
            "should hold a message",
        ),
        (["--", "true"], 2, "OPENAI_BASE_URL: 'nowhere' is not a URL"),
        (["--upstream", "GATEWAY", "--", "no-such-program"], 127, "no such command"),
        (["--upstream", "GATEWAY", "--", "./odd.json"], 126, "Permission denied"),
    ],
)
def test_a_mistake_is_explained(execute, gateway, monkeypatch, arguments, status, reason):
    Path("odd.json").write_text('{"city": "Lisbon"}')
    monkeypatch.setenv("OPENAI_BASE_URL", "nowhere")
    assert (
        reason in execute(*(gateway.url if one == "GATEWAY" else one for one in arguments), status=status).err
    )
