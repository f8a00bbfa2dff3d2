"""A report as JSON, Markdown and JUnit XML. In each, recorded text stays text."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from tapeduck.replay.report import wording
from tapeduck.replay.report.model import Difference, ModelReport, Pattern, Report
from tapeduck.store.ids import short_id
from tapeduck.terminal import excerpt, printable
from tapeduck.wire.jsontext import as_json

_LONGEST_QUOTE = 1500


def to_json(report: Report) -> str:
    return as_json(msgspec.to_builtins(report), indent=2)


def to_markdown(report: Report) -> str:
    """Whatever a user or a model wrote is in code spans, where no link, mention or HTML comes alive."""
    blocks = [f"## {wording.gate_line(report) or 'Replay'}", _code(wording.headline(report))]
    blocks += [
        _table(*table) for table in (wording.summary_table(report), wording.usage_table(report)) if table[1]
    ]
    for name, model in report.models.items():
        if found := list(wording.findings(report, model)):
            blocks += [
                f"**{_code(name)}**",
                _fenced("\n".join(printable(line, one_line=True) for line in found)),
            ]
        if model.patterns:
            blocks.append("\n".join(_markdown_pattern(pattern, model) for pattern in model.patterns))
    if report.notes:
        blocks += ["**Notes**", _fenced("\n".join(report.notes))]
    for difference in report.differences:
        blocks += _markdown_difference(difference)
    if report.more_differences:
        blocks.append(f"{wording.count(report.more_differences, 'more result')} differ.")
    return "\n\n".join(blocks)


def _markdown_pattern(pattern: Pattern, model: ModelReport) -> str:
    line, example = wording.pattern_line(pattern, model), wording.pattern_example(pattern)
    return f"- **{pattern.impact}** {_code(line)}, as in {_code(example)}"


def _markdown_difference(difference: Difference) -> Iterator[str]:
    yield f"#### {difference.verdict} {_code(wording.place(difference))}"
    yield "\n".join(f"- {_code(reason)}" for reason in difference.reasons)
    yield _fenced("\n".join(_diff_lines(difference)), "diff")


def _diff_lines(difference: Difference) -> Iterator[str]:
    if difference.question:
        yield f"  user: {excerpt(difference.question, 200)}"
    for sign, side in (("-", difference.recorded), ("+", difference.replayed)):
        text = str(side)
        text = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"
        yield from (f"{sign} {line}" for line in printable(text).splitlines())


def _table(columns: list[str], rows: list[list[str]]) -> str:
    named = [
        [_code(name).replace("|", "\\|"), *(cell.replace("$", "\\$") for cell in cells)]
        for name, *cells in rows
    ]
    lines = [columns, [":--", *["--:"] * (len(columns) - 1)], *named]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _code(text: str) -> str:
    fence = _longer_than_any(text, 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{printable(text, one_line=True)}{padding}{fence}"


def _fenced(text: str, language: str = "text") -> str:
    fence = _longer_than_any(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _longer_than_any(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def to_junit(report: Report) -> str:
    """With a gate, that alone can fail, as it alone sets the exit status. Without one, each change does."""
    root = Element("testsuites", name=f"tapeduck replay {short_id(report.run_id)}")
    for name, model in report.candidates.items():
        _suite(SubElement(root, "testsuite", name=_xml(name)), report, model)
    if not report.candidates or report.state != "done":
        case = SubElement(
            SubElement(root, "testsuite", name="run"), "testcase", name="finished", classname="run", time="0"
        )
        SubElement(case, "error", message=_xml(report.error or "the run did not finish"))
    for element in (root, *root):
        for attribute, tag in _JUNIT_COUNTS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
        element.set("time", f"{report.seconds:.3f}")
        element.set("timestamp", report.started_at.isoformat(timespec="seconds"))
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="unicode")


_JUNIT_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_JUNIT_FAULTS = {"fail": "failure", "undecided": "error", "changed": "failure", "error": "error"}


def _suite(suite: Element, report: Report, model: ModelReport) -> None:
    def add(name: str, outcome: str, message: str, text: str, seconds: float = report.seconds) -> None:
        case = SubElement(
            suite, "testcase", name=_xml(name), classname=_xml(model.model), time=f"{seconds:.3f}"
        )
        if tag := _JUNIT_FAULTS.get(outcome):
            SubElement(case, tag, message=_xml(message)).text = _xml(text)
        else:
            SubElement(case, "system-out").text = _xml(f"{message}\n{text}")

    counts = ", ".join(f"{calls:,} {verdict}" for verdict, calls in model.counts.items())
    patterns = (wording.pattern_line(pattern, model) for pattern in model.patterns)
    findings = "\n".join([counts, *wording.findings(report, model), *patterns, *report.notes])
    if model.decision:
        add("gate", model.decision.outcome, wording.gate_finding(model), findings)
    else:
        worst = "changed" if model.counts["changed"] else "error" if model.changed_rate != 0 else "same"
        add("all calls", worst, counts, findings)
    for one in report.differences:
        if one.model == model.model:
            message = f"{one.verdict}: {'; '.join(one.reasons)}"
            add(
                f"call {one.call_id}",
                "" if report.gate else one.verdict,
                message,
                "\n".join(_diff_lines(one)),
                (one.duration_ms or 0) / 1000,
            )
    for reason, calls in model.skipped.items():
        case = SubElement(
            suite,
            "testcase",
            name=_xml(f"{calls:,} skipped: {reason}"),
            classname=_xml(model.model),
            time="0",
        )
        SubElement(case, "skipped", message=_xml(reason))


def _xml(text: str) -> str:
    """XML 1.0 cannot hold control codes or these two, not even escaped."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
