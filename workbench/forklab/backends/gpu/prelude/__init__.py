"""The helpers at the top of a generated source: those from the header files, and those made to measure."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files


@cache
def _library(language: str) -> dict[str, str]:
    text = "\n".join(
        files(__name__).joinpath(name).read_text("utf-8") for name in ("common.h", f"{language}.h")
    )
    sections = re.findall(r"^//: (\w+)\n((?:.+\n)+?)(?=\n|\Z)", text, re.MULTILINE)
    return dict(sections)


def helpers_for(kernel: str, language: str, made: dict[str, str]) -> str:
    """The definitions that `kernel` needs, each after those that it needs itself."""
    known = _library(language) | made
    ordered: dict[str, str] = {}
    seen: set[str] = set()

    def include(text: str) -> None:
        for name in re.findall(r"\w+", re.sub(r'//.*|".*?"', "", text)):
            if name in known and name not in seen:
                seen.add(name)
                include(known[name])
                ordered[name] = known[name]

    include(kernel)
    return "\n".join(ordered.values())
