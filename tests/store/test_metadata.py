import json
import subprocess
import sys

import pytest

import tapeduck
from tapeduck.wire.metadata import CONVERSATION_HEADERS, USER_HEADERS, lower_tier, read_metadata


def read(headers=None, **params):
    return read_metadata(tuple((headers or {}).items()), params)


@pytest.mark.parametrize("text", ["plain", "Zoë 会話 😀", "50%41", " padded ", "two\r\nlines", "UTF-8''x"])
def test_the_helper_writes_what_the_proxy_reads(text):
    value = {text: [text, 10**30]}
    headers = tapeduck.headers(
        conversation=text,
        user=text,
        code_version=text,
        purpose=text,
        window=value,
        assembly=value,
        state=value,
        tags=value,
    )
    assert all(sent.isascii() and sent.isprintable() for sent in headers.values())
    meta = read(headers)
    assert {meta.conversation_id, meta.user_id, meta.code_version, meta.purpose} == {text}
    assert [json.loads(c) for c in (meta.window_config, meta.assembly, meta.state, meta.tags)] == [value] * 4


def test_the_helper_never_fails_a_call():
    loop = {}
    loop["self"] = loop
    meta = read(tapeduck.headers(user=7, state={"big": "x" * 70_000}, assembly=loop, tags={"set": {1}}))
    assert (meta.user_id, meta.tags) == ("7", '{"set":"{1}"}')
    assert "over 64 KB" in meta.state
    assert len(meta.notes) == 2


def test_the_helper_says_once_that_it_finds_no_commit():
    code = "import tapeduck; print([tapeduck.headers(code_version=True) for _ in range(2)])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.count("no git commit")) == ("[{}, {}]\n", 1)


def test_the_helper_imports_nothing_heavy():
    code = "import sys, tapeduck; tapeduck.headers(user='u'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"aiohttp", "duckdb", "openai", "pydantic", "msgspec", "click", "pyarrow"} & set(loaded)


@pytest.mark.parametrize("name", CONVERSATION_HEADERS)
def test_conversation_ids_in_headers(name):
    assert read({name.title(): "c-1"}, session_id="from the body").conversation_id == "c-1"


@pytest.mark.parametrize("name", USER_HEADERS)
def test_user_ids_in_headers(name):
    assert read({name.upper(): "u-1"}, user="from the body").user_id == "u-1"


def test_ids_in_the_body():
    conversations = [
        {"session_id": "c"},
        {"metadata": {"conversation_id": "c"}},
        {"conversation": {"id": "c"}},
    ]
    assert {read(**body).conversation_id for body in [*conversations, {"conversation": "c"}]} == {"c"}
    users = [{"user": "u"}, {"safety_identifier": "u"}, {"metadata": {"user_id": "u"}}]
    assert {read(**body).user_id for body in users} == {"u"}
    assert read({"x-parent-session-id": "p"}, prompt_cache_key="k").conversation_id is None


@pytest.mark.parametrize("empty", ["null", "undefined", "{{chat.id}}", " "])
def test_placeholders_are_not_ids(empty):
    assert read({"X-Tapeduck-Conversation": empty, "x-session-id": "real"}).conversation_id == "real"


def test_tags_of_every_tool_are_merged():
    headers = {
        "Helicone-Property-Plan": "pro",
        "langfuse-tags": '["beta"]',
        "x-litellm-tags": "a, b",
        "x-portkey-metadata": '{"env": "dev"}',
        "X-Tapeduck-Tags": "env=prod, url=x=y",
    }
    expected = {"plan": "pro", "beta": True, "a": True, "b": True, "env": "prod", "url": "x=y"}
    assert json.loads(read(headers).tags) == expected


def test_a_malformed_value_is_kept_as_text_and_noted():
    meta = read({"X-Tapeduck-Window": "{sliding", "X-Tapeduck-Tags": "{a", "x-stainless-retry-count": "²"})
    assert (json.loads(meta.window_config), meta.retry_count) == ("{sliding", None)
    assert meta.notes == (
        "X-Tapeduck-Window is not a JSON object; kept as text",
        "X-Tapeduck-Tags is not valid JSON; kept as text",
    )


@pytest.mark.parametrize(
    ("config", "asked", "tier"),
    [
        ("full", "Off", "off"),
        ("metadata", "full", "metadata"),
        ("off", "full", "off"),
        ("full", "nope", "metadata"),
    ],
)
def test_a_request_can_only_record_less(config, asked, tier):
    assert lower_tier(config, asked) == tier
