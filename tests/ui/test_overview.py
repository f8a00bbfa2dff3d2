"""The overview's costs and versions."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from tapeduck.ui.rendering import shortened
from tests.support import traffic
from tests.ui.support import FULL, Page, get, talk

OLD, NEW = "support-assistant-2026.03.1", "support-assistant-2026.03.2"


def table(page, noun):
    section = page.html.split(f'id="cost-by-{noun}">')[1].split("</section>")[0]
    return Page(page.status, page.headers, section.encode())


def test_costs_are_split_and_a_fault_keeps_its_first_version_in_any_period(archive, start):
    def clipped(version, at):
        turns = [(f"Question {n} on {version}?", f"Answer {n} on {version}.") for n in range(4)]
        for one in talk(version, turns, keep=5, window=FULL, code_version=version):
            at += timedelta(seconds=1)
            yield replace(one, started_at=at)

    now = datetime.now(UTC)
    usage = {
        "prompt_tokens": 100_000,
        "completion_tokens": 0,
        "prompt_tokens_details": {"cached_tokens": 40_000},
    }
    dear = traffic.exchange(
        {"model": "gpt-4o-mini", "messages": [traffic.user("Hi")]},
        traffic.completion("Hello.", "gpt-4o-mini", usage),
        at=now,
        meta={"tags": {"plan": "pro", "seats": 3}},
    )
    traffic.record(
        archive, [*clipped(OLD, now - timedelta(days=9)), *clipped(NEW, now - timedelta(days=2)), dear]
    )
    server = start("ui")

    whole, recent = get(server, "/"), get(server, "/", since="7d")
    assert re.search(r"history_clipped .* first in suppor…ant-2026.03.1 .* 1 Recent runs", recent.text)
    assert re.findall(r"<text [^>]*>(supp[^<]+)", whole.html)[:2] == ["supp…026.03.1", "supp…026.03.2"]
    assert "40% of input cached" in whole.text
    assert "gpt-4o-mini 1 40% $0.0120 gpt-4o 8 – $0.00064" in table(whole, "model").text
    assert table(recent, "version").text.endswith(f"none 1 40% $0.0120 {NEW} 4 – $0.00032")
    assert table(whole, "tag").text.endswith("plan=pro 1 40% $0.0120 seats=3 1 40% $0.0120")
    assert [get(server, row).rows for row in table(whole, "tag").rows] == [[f"/calls/{dear.call_id}"]] * 2


@pytest.mark.parametrize(
    ("name", "written"),
    [("1.2", "1.2"), (NEW, "supp…26.03.2"), ("9fceb02d0ae598e95dc970b74767f19", "9fceb02d0a")],
)
def test_a_long_name_keeps_what_tells_it_apart(name, written):
    assert shortened(name, 12) == written
