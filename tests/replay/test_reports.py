import json
from html.parser import HTMLParser
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from tapeduck.cli.views.report import woven
from tests.replay.scripts import answering, last_text, refusal
from tests.support import traffic
from tests.support.traffic import assistant, user

HOSTILE = "<script>x()</script> <img src=x> [link](http://a.example) "
HOSTILE += "[red]\x1b[2J\x00 ]]> `` | \n```\n# title \uffff"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_recorded_text_stays_text_in_every_form(archive, gateway, command):
    replies = {
        HOSTILE: (f"{HOSTILE} 120", f"{HOSTILE} 920"),
        "tool": (assistant(None, ("1", HOSTILE, {HOSTILE: 1})), "No."),
        "error": ("Hello.", None),
    }
    meta = {"conversation": "<img src=x>`"}
    traffic.record(
        archive,
        [
            traffic.chat([user(q)], old, model=HOSTILE, upstream=gateway.url, meta=meta)
            for q, (old, _) in replies.items()
        ],
    )
    answering(gateway, lambda body: replies[last_text(body)][1] or refusal(HOSTILE))
    command("replay", "--gate", 0.05, status=3)

    forms = ("terminal", "json", "markdown", "junit", "html")
    shown = {form: command("report", "--format", form).stdout for form in forms}

    for text in shown.values():
        assert "120 → 920" in text
        assert not {"\x1b", "\x00"} & set(text)
    assert "[red]" in shown["terminal"]
    assert f"{HOSTILE} 920" in [one["replayed"]["text"] for one in json.loads(shown["json"])["differences"]]
    rendered = Page(MarkdownIt("commonmark").enable("table").render(shown["markdown"]))
    for page in (rendered, Page(shown["html"])):
        assert "table" in page.tags
        assert not page.tags & {"script", "img", "a", "link"}
        assert "<script>x()</script>" in page.text
    assert "h1" not in rendered.tags
    assert {"svg", "ins", "del"} <= Page(shown["html"]).tags
    suites = ElementTree.fromstring(shown["junit"])
    assert (suites.get("tests"), suites.get("errors"), suites.get("failures")) == ("4", "1", "0")


def test_without_a_gate_junit_fails_on_each_change(archive, gateway, command):
    traffic.record(
        archive, [traffic.chat([user(reply)], reply, upstream=gateway.url) for reply in ("Hello.", "5")]
    )
    suites = ElementTree.fromstring(command("replay", "--format", "junit").stdout)
    assert [failure.get("message")[:7] for failure in suites.iter("failure")] == ["1 same,", "changed"]


def test_unknown_usage_is_not_reported_as_zero(archive, gateway, replay):
    call = traffic.exchange(
        {"model": "m", "messages": [user("hi")]},
        traffic.completion("Hello.", "m", None),
        upstream=gateway.url,
    )
    traffic.record(archive, [call, traffic.chat([user("ho")], model="m", upstream=gateway.url)])
    answering(gateway, lambda body: "Hello.")
    report = replay()
    model = report["models"]["m"]
    assert (model["recorded"]["input_tokens"], model["replayed"]["input_tokens"]) == (None, 24)
    assert (model["replayed"]["cost_usd"], report["spent_usd"]) == (None, None)


def test_a_replaced_word_at_the_end_of_a_line_stays_beside_its_replacement():
    assert woven("It is $125\n\nThanks", "It is $225\n\nThanks").plain == "It is $[-125-]{+225+}\n\nThanks"
