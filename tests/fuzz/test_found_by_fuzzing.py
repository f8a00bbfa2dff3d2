"""Inputs that once crashed, or took quadratic time, which at these sizes would outlast the time-out."""

import json
from pathlib import Path

import pytest

from tapeduck.config import load_config
from tapeduck.diagnose.offline import check_calls
from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import BadRecord, UsageError
from tapeduck.store.privacy.rules import needs_redaction
from tapeduck.store.settings import Privacy
from tapeduck.transfer.foreign_json import read_time
from tapeduck.transfer.reading import read_calls
from tapeduck.transfer.text import parse_toml
from tapeduck.wire.masking import without_credentials
from tapeduck.wire.passages import passages_of, split_passages, unescaped
from tapeduck.wire.paths import parse_path
from tests.support import traffic

SIZE = 1_000_000
HEX = "0a" * (SIZE // 2)


def decoded(response, path="/v1/speech"):
    return Decoder().decode(traffic.exchange({}, response, path=path))


def test_hex_beside_a_url_in_the_state():
    state = {"page": "https://a.example/?token=t", "blob": HEX}
    masked = json.loads(without_credentials(json.dumps(state)))
    assert masked == state | {"page": "https://a.example/?token=[credential]"}


def test_a_state_that_claims_to_be_encoded_again_and_again():
    state = "UTF-8''" * 5000
    assert without_credentials(state) == state


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(json.dumps({"audio": HEX, "usage_tokens": 9}), id="hex"),
        pytest.param('{"tokens": "' + '\\"' * SIZE, id="an open string"),
        pytest.param('{"tokens":' * (SIZE // 10) + '["a",' * (SIZE // 10), id="deep nesting"),
    ],
)
def test_a_reply_that_is_not_decoded(body):
    assert decoded(body.encode()).response == body.encode()


@pytest.mark.parametrize("stretch", ["<", "a"])
def test_a_system_prompt(stretch):
    call = Decoder().decode(traffic.chat([traffic.system(stretch * SIZE + " {{name}}"), traffic.user("Hi")]))
    assert [finding.kind for finding in check_calls([call])] == ["template_unfilled"]


def test_passages():
    assert split_passages(":" * SIZE + "a. Yes") == [":" * SIZE + "a", "Yes"]
    assert unescaped("\\" * SIZE + " \\u0041").endswith("\\ A")
    assert len(passages_of("Well... yes?! No.")) == 3


@pytest.mark.parametrize("stretch", ["-eyJa", "%2B"])
def test_redaction(stretch):
    assert not needs_redaction("%40 " + stretch * (SIZE // 2), Privacy(redact=("keys", "emails")))


def test_spaces_in_a_file():
    with pytest.raises(BadRecord):
        read_time("1" + " " * SIZE + "x")
    Path("log").write_text(" " * 900_000 + json.dumps({"messages": [traffic.user("Hi")], "response": "Ho"}))
    assert [call.reply_text for call in read_calls("log")] == ["Ho"]


def test_a_number_with_more_digits_than_python_reads():
    assert parse_path(f"a[{'9' * 5000}]") == ("a", "9" * 5000)
    Path("config.toml").write_text(f"port = {'9' * 5000}")
    with pytest.raises(UsageError, match="not valid TOML"):
        load_config()


@pytest.mark.parametrize("part", [".a", ' . "a,="', ".'#'"])
@pytest.mark.parametrize("line", ["[a{}]", "a{} = 1", "b = {{a{} = 1}}"])
def test_a_toml_name_of_many_parts(line, part):
    Path("config.toml").write_text(line.format(part * SIZE))
    with pytest.raises(UsageError, match="more than 100 dotted parts"):
        load_config()
    assert parse_toml(f"c = '{'.' * 500}'  # {'.' * 500}\n" + line.format(part * 99))["c"] == "." * 500
