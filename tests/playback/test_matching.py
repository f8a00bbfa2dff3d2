import gzip

import pytest

from tapeduck.proxy.playback.matching import Matcher
from tapeduck.proxy.playback.recordings import Recordings
from tapeduck.store.errors import UsageError
from tapeduck.wire.paths import parse_path, write_path
from tests.playback.support import calls
from tests.support.traffic import assistant, exchange, system, user

HISTORY = [
    system("Today is 2026-03-01."),
    user("Hi"),
    assistant(None, ("t1", "f", {"a": 1, "b": 2})),
    user("Go"),
]
REQUEST = {"model": "m", "temperature": 0, "messages": HISTORY}


def request(body=None, *, path="/v1/chat/completions", fields=None, **changes):
    return calls(exchange(body or REQUEST | changes, {}, path=path, **fields or {}))[0]


def with_message(position, message):
    return request(messages=[*HISTORY[:position], *filter(None, [message]), *HISTORY[position + 1 :]])


def recordings(**options):
    return Recordings([request()], Matcher(**options))


@pytest.mark.parametrize(
    "sent",
    [
        request(dict(reversed(REQUEST.items()))),
        request(temperature=0.0, stop=None),
        request(stream=True, stream_options={"include_usage": True}),
        request(path="/chat/completions"),
        request(path="/u/azure/v1/chat/completions/"),
        with_message(1, {"content": [{"type": "text", "text": "Hi"}], "role": "user", "name": None}),
        with_message(2, assistant(None, ("t1", "f", {"b": 2, "a": 1}))),
        request(
            gzip.compress(request().request), fields={"request_headers": (("Content-Encoding", "gzip"),)}
        ),
    ],
)
def test_spelling_does_not_matter(sent):
    assert recordings().find(sent)


@pytest.mark.parametrize(
    ("sent", "path"),
    [
        (request(model="other"), "model"),
        (request(temperature=False), "temperature"),
        (request(seed=2**70), "seed"),
        (request(path="/v1/completions"), "URL"),
        (request(fields={"query": "api-version=2"}), "query.api-version"),
        (with_message(1, user("Hi ")), "messages[1].content"),
        (with_message(1, None), "messages[1]"),
        (with_message(2, assistant(None, ("t2", "f", {"a": 1, "b": 2}))), "messages[2].tool_calls[0].id"),
        (
            with_message(2, assistant(None, ("t1", "f", {"a": 1, "b": 3}))),
            "messages[2].tool_calls[0].function.arguments.b",
        ),
    ],
)
def test_a_difference_in_meaning_is_a_miss_at_just_that_path(sent, path):
    assert recordings().find(sent) is None
    assert [write_path(found.path) for found in recordings().explain(sent).differences] == [path]


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"ignore": ["user"]}, request(user="u2")),
        ({"ignore": ["$.metadata.run"]}, request(metadata={"run": 2})),
        ({"ignore": ["messages[0]"]}, with_message(0, system("Other"))),
        ({"ignore": ["messages.0.content"]}, with_message(0, system("Other"))),
        ({"ignore": ["messages[-1].content"]}, with_message(3, user("Stop"))),
        (
            {"ignore": ["messages[*].tool_calls[].id"]},
            with_message(2, assistant(None, ("t9", "f", {"a": 1, "b": 2}))),
        ),
        ({"mask": [r"\d{4}-\d\d-\d\d"]}, with_message(0, system("Today is 2027-12-31."))),
    ],
)
def test_ignore_and_mask_cover_what_they_name_and_no_more(options, sent):
    assert recordings().find(sent) is None
    assert recordings(**options).find(sent)
    assert recordings(**options).find(with_message(1, user("Bye"))) is None


def test_an_upload_matches_whatever_its_boundary():
    def upload(boundary, audio):
        body = b"--%s\r\n\r\n%s\r\n--%s--" % (boundary, audio, boundary)
        media = (("Content-Type", f"multipart/form-data; boundary={boundary.decode()}"),)
        return request(body, path="/v1/audio/transcriptions", fields={"request_headers": media})

    uploads = Recordings([upload(b"aaa111", b"\xff1")], Matcher())
    assert uploads.find(upload(b"bbb222", b"\xff1"))
    assert uploads.find(upload(b"bbb222", b"\xff2")) is None


def test_a_miss_shows_the_closest_recording_around_the_place_where_it_differs():
    rules = "Follow the rules. " * 40
    others = [request(messages=[user(f"Other {number}")]) for number in range(50)]
    many = Recordings([*others, with_message(0, system(rules + "Never refund.")), *others], Matcher())
    text = str(many.explain(with_message(0, system(rules + "Always refund."))))
    assert "never recorded" in text
    assert "recording 51 " in text
    assert "messages[0].content" in text
    assert 'rules. Never refund."' in text
    assert 'rules. Always refund."' in text
    assert len(text) < 500


@pytest.mark.parametrize("path", [("a", 0, "b"), ("metadata", "a.b"), ("logit_bias", "50256")])
def test_a_path_that_a_miss_prints_can_be_given_to_ignore(path):
    assert parse_path(write_path(path)) == path


@pytest.mark.parametrize(
    "options", [{"ignore": [""]}, {"ignore": ["a["]}, {"mask": ["("]}, {"mask": [r"\d*"]}]
)
def test_a_bad_path_or_mask_is_refused(options):
    with pytest.raises(UsageError):
        Matcher(**options)
