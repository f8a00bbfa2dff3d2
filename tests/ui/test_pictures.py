from datetime import timedelta
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapeduck.diagnose.explain.loading import load_tree
from tapeduck.matches import around
from tapeduck.ui import chat, pictures
from tapeduck.ui.pages.overview import Timeline
from tapeduck.ui.rendering import marked, money
from tests.support import traffic
from tests.ui.support import talk


def test_a_long_map_agrees_with_the_tree_and_its_names_do_not_collide(archive):
    turns = [(f"Question {n}?", f"Answer {n}.") for n in range(60)]
    traffic.record(archive, talk("long", turns, keep=9, window={"strategy": "sliding"}))
    tree = load_tree(archive, "long")
    path = chat.branch_through(tree, None)
    drawn = pictures.context_map(tree, path, holders={42})

    columns = [{} for _ in path]
    for row in drawn.rows:
        for stretch in row.stretches:
            for at in range(stretch.start, stretch.start + stretch.length):
                columns[at][row.number] = stretch.state
    assert columns == tree.cells(path)
    assert max(len(row.stretches) for row in drawn.rows) == 3
    named = drawn.named_rows()
    assert 42 in [drawn.rows[at].number for at in named]
    assert min(below - above for above, below in pairwise(named)) * drawn.row_height >= 17


def test_each_branch_has_a_lane_and_the_one_shown_is_marked(site):
    tree = load_tree(site.archive, "branched")
    nodes = pictures.tree_nodes(tree, chat.branch_through(tree, 1))
    places = {node.turn.call.reply_text: (node.depth, node.lane, node.is_on_path) for node in nodes}
    assert places == {"Teal.": (0, 0, True), "Mint.": (1, 0, False), "Navy.": (1, 1, True)}


@given(st.timedeltas(timedelta(0), timedelta(days=400)), st.timedeltas(timedelta(0), timedelta(days=9000)))
def test_a_timeline_holds_its_calls_in_few_buckets(offset, length):
    first = traffic.EPOCH + offset
    timeline = Timeline.covering(first, first + length)
    assert timeline.at(0) <= first < timeline.at(1)
    assert timeline.at(timeline.buckets - 1) <= first + length < timeline.at(timeline.buckets)
    assert timeline.buckets <= 61


def test_a_match_is_marked_inside_escaped_text():
    assert marked("<A\n b> &lt;", "a B>") == "&lt;<mark>A\n b&gt;</mark> &amp;lt;"
    assert marked("a < b", "lt") == "a &lt; b"
    assert around("one two three four needle", "NEEDLE", lead_in=8) == "…four needle"


@pytest.mark.parametrize(
    ("amount", "written"), [(None, "–"), (0.0, "$0.00"), (0.0000123, "$0.000012"), (1234.5, "$1,234.50")]
)
def test_a_small_cost_is_not_rounded_to_nothing(amount, written):
    assert money(amount) == written
