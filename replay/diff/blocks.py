"""Code, configuration and tables within a reply, compared by their structure."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from textwrap import dedent
from typing import Any, NamedTuple

import msgspec
import yaml
from pygments import lexers, token, util
from rapidfuzz.distance import Levenshtein

from tapeduck.replay.diff.changes import Change
from tapeduck.replay.diff.structure import value_changes
from tapeduck.replay.diff.words import from_where_they_part, quoted
from tapeduck.transfer.text import parse_toml
from tapeduck.wire.jsontext import loads

_FENCED = re.compile(
    r"^[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+#.-]++)?+[^\n`]*+\n(.*?)(?:^[ \t]*+\1|(?(2)\Z|(?!)))",
    re.DOTALL | re.MULTILINE,
)
_BARE_CONFIG = re.compile(r"(?:---\n)?(?:(?: *(?:- )?[a-z_][\w.-]*:(?: .*)?| *- .*| *#.*|)(?:\n|\Z))++")
_SQL_VERB = (
    r"SELECT\s|WITH (?:RECURSIVE )?\w+ AS\b|INSERT INTO\b|UPDATE [^\s]+\s+SET\b|DELETE FROM\b"
    r"|(?:CREATE|ALTER|DROP) (?:OR REPLACE |UNIQUE )?(?:TABLE|VIEW|INDEX)\b"
)
_BARE_SQL = re.compile(
    rf"(?:^(?:{_SQL_VERB})|\A(?:{_SQL_VERB.lower()}))(?:'[^'\n]*+'|[^;\n]|\n(?!\n))*+;?", re.MULTILINE
)
"""Up to its semicolon or a blank line. A sentence opens with one capital, and SQL with all or none."""
_TABLE = re.compile(r"^ *(\|.*\|) *\n *\|[-:| ]+\| *((?:\n *\|.*\| *)+)", re.MULTILINE)
_LAID_OUT = ("", "python", "py", "python3", "yaml", "yml", "make", "makefile", "haskell")
"""Where no parser reads them, the indentation of these languages is all the structure there is."""
_PROSE = ("text", "txt", "plaintext", "markdown", "md")
_BY_LINE = (*_LAID_OUT, "sh", "bash", "shell", "zsh", "console", "dockerfile", "ini", "ruby")
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, yaml.YAMLError)


class CodeBlock(NamedTuple):
    language: str
    source: str


def split_code(text: str) -> tuple[list[CodeBlock], str]:
    """A reply's blocks of code, and the prose around them. A reply may also be bare code."""
    if "```" in text or "~~~" in text:
        blocks = [CodeBlock(_language(found), dedent(found[3])) for found in _FENCED.finditer(text)]
        prose = _FENCED.sub(lambda found: found[3] if _language(found) in _PROSE else "", text)
        return [block for block in blocks if block.language not in _PROSE], prose.strip()
    if statements := [CodeBlock("sql", found) for found in _BARE_SQL.findall(text)]:
        return statements, _BARE_SQL.sub("", text).strip()
    if "\n" in text and re.search(r"^ +\S", text, re.MULTILINE):
        if _BARE_CONFIG.fullmatch(text) and re.match(r"[^:]*:", text):
            return [CodeBlock("yaml", text)], ""
        if _python(text) is not None:
            return [CodeBlock("python", text)], ""
    return [], text


def _language(fenced: re.Match[str]) -> str:
    return (fenced[2] or "").lower()


def code_changes(
    old: Sequence[CodeBlock], new: Sequence[CodeBlock], ignore: Sequence[str]
) -> Iterator[Change]:
    for was, now in zip_longest(old, new, fillvalue=CodeBlock("", "")):
        language = was.language or now.language
        before, after = (_data(block.source, language) for block in (was, now))
        if before is not None and after is not None:
            yield from value_changes(before, after, ignore)
        else:
            yield from _first_edit(*_units(was.source, now.source, language), language)


def split_tables(text: str) -> tuple[dict[str, str], str]:
    """The cells of its Markdown tables, by the names of their row and column, and the prose around them."""
    cells: dict[str, str] = {}
    for header, body in _TABLE.findall(text):
        columns = _cells(header)
        for name, *values in map(_cells, body.strip().split("\n")):
            for column, value in zip(columns[1:], values, strict=False):
                place = f"{name} / {column}"
                cells[place] = f"{cells[place]}; {value}" if place in cells else value
    return cells, _TABLE.sub("", text)


def _cells(row: str) -> list[str]:
    return [cell.strip(" *_`") for cell in row.strip()[1:-1].split("|")]


def _yaml(source: str) -> Any:
    if re.search(r"(?<!\S)\*\w", source):
        raise ValueError("an alias may expand without bound")
    documents = list(yaml.safe_load_all(source))
    return documents[0] if len(documents) == 1 else documents


_PARSERS: dict[str, Callable[[str], Any]] = {"yaml": _yaml, "yml": _yaml, "toml": parse_toml}
_PARSERS |= {"json": loads, "": loads}


def _data(source: str, language: str) -> Any:
    with suppress(KeyError, *_UNREADABLE):
        value = msgspec.to_builtins(_PARSERS[language](source), str_keys=True)
        return value if value and isinstance(value, dict | list) else None
    return None


def _units(old: str, new: str, language: str) -> tuple[list[str], list[str]]:
    """Lines or tokens of both, with no comments, in a layout that does not depend on the writer's."""
    if language in ("", "python", "py", "python3"):
        before, after = _python(old), _python(new)
        if before and after:
            return before, after
    return _tokens(old, language), _tokens(new, language)


def _python(source: str) -> list[str] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
        return [line for line in ast.unparse(tree).split("\n") if line]
    except _UNREADABLE:
        return None


def _tokens(source: str, language: str) -> list[str]:
    try:
        lexed: Iterator[tuple[Any, str]] = lexers.get_lexer_by_name(language).get_tokens(source)
    except util.ClassNotFound:
        lexed = iter([(token.Text, source)])
    pieces = []
    for kind, text in lexed:
        if kind in token.String:
            pieces.append(text.replace(" ", "·"))  # white space counts inside a string
        elif (
            kind in token.Comment
            and kind not in token.Comment.Preproc
            and kind not in token.Comment.PreprocFile
        ):
            pieces.append("\n" if text.endswith("\n") else "")
        else:
            pieces.append(text.upper() if kind in token.Keyword and "sql" in language else text)
    code = "".join(pieces)
    if "sql" in language:
        code = code.rstrip().removesuffix(";")
    if language not in _BY_LINE:
        return re.findall(r"\w+|\S", code)
    lines = [line for line in code.split("\n") if line.strip()]
    if language not in _LAID_OUT:
        return [" ".join(line.split()) for line in lines]
    depths = sorted({len(line) - len(line.lstrip()) for line in lines})
    return ["    " * depths.index(len(line) - len(line.lstrip())) + " ".join(line.split()) for line in lines]


def _first_edit(before: list[str], after: list[str], language: str) -> Iterator[Change]:
    for step, start, end, new_start, new_end in Levenshtein.opcodes(before, after).as_list():
        if step != "equal":
            was, now = " ".join(before[start:end]), " ".join(after[new_start:new_end])
            if was.split() == now.split():
                was, now = (
                    f"{line.strip()} at depth {(len(line) - len(line.lstrip())) // 4}" for line in (was, now)
                )
            was, now = from_where_they_part(was, now)
            yield Change("code", "answer", quoted(was) or None, quoted(now) or None, language or None)
            return
