"""A visitor without a browser, and an archive with a little of everything."""

import html
import http.client
import re
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from tests.support import traffic
from tests.support.traffic import assistant, chat, system, user

HOSTILE = "</title></textarea></pre>\"'><img src=/planted onerror=alert(1)><script>alert(1)</script>{{7*7}}"
ODD_ID = f"../a b/?#&%2F {HOSTILE}"
FULL = {"strategy": "full"}


@dataclass
class Page:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def html(self):
        return self.body.decode()

    @property
    def text(self):
        return " ".join(html.unescape(re.sub(r"</?(mark|del|ins)>|(<[^>]*>)", _gap, self.html)).split())

    def links(self, marker=""):
        tags = [tag for tag in re.findall(r"<a [^>]*>", self.html) if marker in tag]
        return [html.unescape(found[1]) for tag in tags if (found := re.search(r'href="([^"]*)"', tag))]

    @property
    def rows(self):
        return self.links("whole-row")


def _gap(match):
    return " " if match[2] else ""


def get(server, address, /, *, status=200, headers=None, body=None, **query):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        target = address.partition("#")[0] + (f"?{urlencode(query)}" if query else "")
        connection.request("POST" if body else "GET", target, body, headers or {})
        response = connection.getresponse()
        page = Page(response.status, response.headers, response.read())
    assert status in (None, page.status), (target, page.status, page.text[:600], server.log)
    return page


def talk(conversation, turns, *, keep=None, **meta):
    """Each turn is a question and its reply. `keep` is how many messages the app sends."""
    history = []
    for question, reply in turns:
        history.append(user(question) if isinstance(question, str) else question)
        sent = [system("You run a shop."), *(history[-keep:] if keep else history)]
        yield chat(sent, reply, meta={"conversation": conversation, **meta})
        history.append(assistant(reply) if isinstance(reply, str) else reply)


def shop():
    """The exchanges, by name."""
    small_talk = [(f"Question {n} about bells?", f"Answer {n} about bells.") for n in range(3)]
    opening = [user("Name a colour."), assistant("Teal.")]
    branched = {"meta": {"conversation": "branched"}}
    lookup = assistant(None, ("call_1", "find_order", {"order": "B-77"}))
    result = {"role": "tool", "tool_call_id": "call_1", "content": '{"price": 1.10}'}
    summary = "Earlier, the customer asked several things about bells and got answers."
    summarised = {"meta": {"conversation": "summarised", "window": {"strategy": "summary", "max_tokens": 40}}}
    odd = {"user": HOSTILE, "code_version": HOSTILE, "tags": {HOSTILE: HOSTILE}, "state": {HOSTILE: HOSTILE}}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "/planted.png"}}]}
    groups = {
        "forgetful": talk(
            "forgetful",
            [("My order is A-1234.", "Noted, it costs 120 euros."), *small_talk],
            keep=5,
            window=FULL,
            user="ana",
            code_version="1.0",
        ),
        "tools": talk(
            "tools",
            [("Where is B-77?", lookup), (result, "On its way.")],
            code_version="1.1",
            tags={"k": "v"},
        ),
        "branched": [
            chat(opening[:1], "Teal.", **branched),
            chat([*opening, user("A darker one?")], "Navy.", **branched),
            chat([*opening, user("A lighter one?")], "Mint.", **branched),
        ],
        "summarised": [
            *talk("summarised", [("I am Z-9.", "Hello there."), *small_talk]),
            chat([user("Sum it up.")], summary, meta={"conversation": "summarised", "purpose": "summary"}),
            chat([system("You run a shop."), system(summary), user("Who am I?")], "No idea.", **summarised),
        ],
        "odd": talk(
            ODD_ID,
            [
                (HOSTILE + "\u202e\x1b[2J", assistant("=1+1", ("c", HOSTILE, HOSTILE))),
                (image, "![x](/planted.png)"),
            ],
            **odd,
        ),
        "failed": [
            traffic.exchange(
                {"model": HOSTILE, "messages": [user("Anyone?")]}, {"error": {"message": HOSTILE}}, status=503
            )
        ],
        "private": [chat([user("A secret.")], tier="metadata", meta={"conversation": "private"})],
        "binary": [traffic.exchange(b"\xff\x00", b"\xfe\x01", path="/v1/audio/speech")],
        "filler": [chat([user(f"Filler {n}")], meta={"conversation": f"filler-{n}"}) for n in range(55)],
    }
    return {name: list(exchanges) for name, exchanges in groups.items()}


def recorded(line, **fields):
    """An exchange from a line of the corpus."""
    return traffic.exchange(
        line["request"].encode(),
        line["response"].encode(),
        path=line["path"],
        status=line["status"],
        response_headers=(("Content-Type", line["content_type"]),),
        **fields,
    )


def turns_of(page):
    """Each turn of a conversation's page, as a page of its own."""
    turns = page.html.split('<section class="turn"')[1:]
    return [Page(page.status, page.headers, f"<section{turn}".encode()) for turn in turns]
