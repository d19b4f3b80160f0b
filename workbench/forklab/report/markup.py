"""HTML from parts. Every plain string is escaped, so a name or a reason can only ever be text."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pygments
from markupsafe import Markup, escape
from pygments import token
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer, RegexLexer, words
from pygments.lexers import get_lexer_by_name

from forklab.report.figures import chart

CSS = Path(__file__).with_name("displays.css").read_text(encoding="utf-8") + chart.CSS
MOST_LINES = 1200  # of one listing


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`tag("td.number", 3, aria_sort="ascending")`. None is left out, and a list or generator is spread."""
    element, *classes = name.split(".")
    written = {"class": " ".join(filter(None, classes)) or None} | attributes
    pairs = (
        f' {key.replace("_", "-")}="{escape(value)}"' for key, value in written.items() if value is not None
    )
    end = "" if element == "input" else f"{joined(children)}</{element}>"
    return Markup(f"<{element}{''.join(pairs)}>{end}")


def joined(children: Iterable[object]) -> Markup:
    spread = (
        joined(each) if isinstance(each, Iterable) and not isinstance(each, str) else each
        for each in children
    )
    return Markup().join(escape(each) for each in spread if each is not None)


def picture(figure: chart.Chart) -> Markup:
    return Markup(figure.html())


def note(*words: object) -> Markup:
    return tag("p.fl-note", *words)


def table(heads: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag(
        "table.fl-table", tag("thead", tag("tr", (tag("th", head) for head in heads))), tag("tbody", body)
    )


def chips(knobs: Mapping[str, Any]) -> Markup:
    """The knobs that are in use."""
    used = {key: value for key, value in knobs.items() if value not in ("", None)}
    return joined(
        (tag("span.fl-chip", tag("span.fl-faint", f"{key}="), value), " ") for key, value in used.items()
    )


class _IrLexer(RegexLexer):
    """Graphs, and both levels of the tile IR."""

    _WORDS = "kernel for in if else by return dot over on of as stage store share atomic via reaches and"
    tokens: ClassVar = {
        "root": [
            (r"#.*|^===.*", token.Comment),
            (words(_WORDS.split(), suffix=r"\b"), token.Keyword),
            (r"(?:bf16|[fiu](?:4|8|16|32|64)|f8\w+)\b", token.Keyword.Type),
            (r"[A-Za-z_]\w*(?=\()", token.Name.Function),
            (r"[A-Za-z_%]\w*|\s+", token.Text),
            (r"\d[\w.]*", token.Number),
            (r".", token.Text),
        ]
    }


class _AssemblyLexer(RegexLexer):
    """SASS, AMD's and the host's: all are an optional address and predicate, an opcode and operands."""

    tokens: ClassVar = {
        "root": [
            (r"/\*.*?\*/|//.*|^\s*[.#;=].*|^\S.*:$", token.Comment),
            (r"@!?\w+", token.Name.Function),
            (r"[A-Za-z][\w.]*", token.Keyword, "operands"),
            (r"\s|.", token.Text),
        ],
        "operands": [
            (r"\n", token.Text, "#pop"),
            (r"/\*.*?\*/|//.*", token.Comment),
            (r"0x[0-9a-f]+", token.Number),
            (r"[\w ,.]+?\b|.", token.Text),
        ],
    }


def _lexer(language: str) -> Lexer:
    if language in ("cuda", "hip", "python", "bash"):
        return get_lexer_by_name("cuda" if language == "hip" else language)
    return _AssemblyLexer() if language == "asm" else _IrLexer()


def _coloured(lines: Sequence[str], language: str) -> list[Markup]:
    if language == "asm":  # disassemblers pad for a wide terminal
        lines = [re.sub(" {3,}", "  ", line) for line in lines]
    lexer = _lexer(language)
    lexer.stripnl = False
    text = pygments.highlight("\n".join(lines) + "\n", lexer, HtmlFormatter(nowrap=True))
    return [Markup(line) for line in text.split("\n")[: len(lines)]]


def listing(text: str, language: str) -> Markup:
    """`language` is "cuda", "hip", "python", "bash", "asm", or anything else for forklab's own IR."""
    lines = text.splitlines()
    code = tag("pre.fl-code", Markup("\n").join(_coloured(lines[:MOST_LINES], language)))
    return joined([code, _rest(len(lines))])


def difference(before: str, after: str, language: str) -> Markup:
    """A unified diff that keeps the highlighting."""
    if language == "asm":  # one added instruction moves every later address
        before, after = (re.sub(r"/\*[0-9a-f]+\*/|// [0-9A-F]{12}:.*", "", each) for each in (before, after))
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm=""))[2:]
    if not lines:
        return note("The two are the same at this level.")
    shown = lines[:MOST_LINES]
    coloured = _coloured(["" if line[0] == "@" else line[1:] for line in shown], language)
    kinds = {"+": "ins", "-": "del", " ": "span", "@": "span.fl-faint"}
    rows = (
        tag(f"{kinds[line[0]]}.fl-line", "⋯" if line[0] == "@" else f"{line[0]} ", text)
        for line, text in zip(shown, coloured, strict=True)
    )
    return joined([tag("pre.fl-code", rows), _rest(len(lines))])


def _rest(count: int) -> Markup | None:
    return note(f"{count - MOST_LINES} more lines; plan.ir() gives them all.") if count > MOST_LINES else None
