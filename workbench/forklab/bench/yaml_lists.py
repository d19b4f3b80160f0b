"""YAML: plain lists of problems, mask-64 logs, and `Tests:` files whose lists multiply out."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from forklab.bench import flags
from forklab.bench.problem import Refusal
from forklab.bench.reading import MOST_PROBLEMS, Line, text_of
from forklab.errors import BenchError

MOST_CHARACTERS = 2**20  # of one document; a log is read an entry at a time
MOST_INCLUDES = 16
MOST_DEPTH = 8  # of what a test nests
MOST_STEPS = 2_000_000  # of multiplying out, which aliases could make endless

_ENTRY = re.compile(r"-\s+\{(?=\s*[\"']?\w+[\"']?\s*:)")
_INCLUDE = re.compile(r"^include\s*:[ \t]*(\S+).*$", re.MULTILINE)
_SECTION = re.compile(r"^(?:Tests|include)\s*:", re.MULTILINE)
# What the original's logs and test harness write beside a problem.
_BOOKKEEPING = re.compile(
    r"name|category|known_bug_platforms|gpu_arch\w*|pad|threads|streams|devices|timing|algo|workspace_size"
    r"|(unit|allclose)_check|norm_check_assert|use_ext\w*|print_solution_found|(solution|kernel)_[nN]ame"
)
_ZERO_BASED = {"activation_arg0": "activation_arg1", "activation_arg1": "activation_arg2"}


def looks_like_yaml(text: str) -> bool:
    has_yaml = _SECTION.search(text) or _ENTRY.search(text) or re.search(r"^- \w+:", text, re.MULTILINE)
    return bool(has_yaml) and not re.search(r"^[^#\n]{0,500}hipblaslt-bench\s+-", text, re.MULTILINE)


def lines_of(text: str, folder: Path | None, notes: list[str]) -> Iterator[Line | Refusal]:
    steps = itertools.count()
    is_log = (
        _ENTRY.search(text) and not _SECTION.search(text) and not re.search(r"^- [^{]|<<", text, re.MULTILINE)
    )
    for place, entry, repeats in _log_entries(text, notes) if is_log else _document(text, folder, notes):
        try:
            tests = _loaded(entry) if isinstance(entry, str) else entry
            if not isinstance(tests, dict):
                raise BenchError("expected keys and values")
            for test in _multiplied(list(tests.items()), steps):
                yield _line(place, test, repeats)
        except BenchError as error:
            yield Refusal(place, str(error))


def _loaded(text: str) -> Any:
    """Every value stays text, so `N` and `off` are no booleans, and no tag is acted on."""
    if len(text) > MOST_CHARACTERS:
        raise BenchError(f"the YAML is longer than the limit of {MOST_CHARACTERS} characters")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise BenchError("the YAML is nested too deeply") from None
    except yaml.YAMLError as error:
        raise BenchError(f"not valid YAML: {' '.join(str(error).split())[:300]}") from None


def _log_entries(text: str, notes: list[str]) -> Iterator[tuple[str, Any, int]]:
    """Each distinct `- {...}` with its repeats. It ends at its brace, whatever else the program printed."""
    text = re.sub(r"(?m)(?:^|[ \t])#.*", "", text)
    before, *entries = _ENTRY.split(text)
    found: dict[str, tuple[int, int]] = {}
    number, noise = 1 + before.count("\n"), before.split("\n")[:-1]
    for entry in entries:
        body, brace, after = entry.partition("}")
        first, repeats = found.get("{" + body + brace, (number, 0))
        found["{" + body + brace] = first, repeats + 1
        number += entry.count("\n")
        noise += after.split("\n")[1 : None if entry is entries[-1] else -1]
    if skipped := sum(line.strip() not in ("", "---", "...") for line in noise):
        notes.append(f"passed over {skipped} line{'s' * (skipped > 1)} with no problem")
    return ((f"line {first}", entry, repeats) for entry, (first, repeats) in found.items())


def _document(text: str, folder: Path | None, notes: list[str]) -> Iterator[tuple[str, Any, int]]:
    missing: list[str] = []
    try:
        document = _loaded(_with_includes(text, folder, missing, itertools.count()))
    except BenchError as error:
        if missing and "undefined alias" in str(error):
            raise BenchError(f"missing include {' and '.join(missing)}, so it is {error}") from None
        raise
    notes += [f"missing include {name}: any defaults in it do not apply" for name in missing]
    sections = document if isinstance(document, dict) else {"Tests": document}
    tests, defaults = sections.get("Tests"), sections.get("Defaults", {})
    if not isinstance(tests, list) or not isinstance(defaults, dict):
        raise BenchError("expected a list of problems, or Tests: with one")
    for number, test in enumerate(tests, 1):
        yield f"test {number}", {"<<": defaults, "test": test} if isinstance(test, dict) else [], 1


def _with_includes(text: str, folder: Path | None, missing: list[str], taken: Iterator[int]) -> str:
    """As in the original, an `include:` line stands for the text of its file."""

    def included(match: re.Match[str]) -> str:
        if next(taken) >= MOST_INCLUDES:
            raise BenchError(f"there are more than {MOST_INCLUDES} includes, or a file includes itself")
        path = (folder or Path()) / match[1].strip("\"'")
        if folder is None or path.suffix not in (".yaml", ".yml") or not path.is_file():
            missing.append(match[1])
            return ""
        with path.open("rb") as file:
            inner = re.sub(r"(?m)^(?:---|\.\.\.)\s*$", "", "\n".join(text_of(file, path).splitlines()))
        return _with_includes(inner, path.parent, missing, taken)

    return _INCLUDE.sub(included, text)


def _multiplied(pairs: list[tuple[str, Any]], steps: Iterator[int], depth: int = 0) -> list[dict[str, str]]:
    """A list is alternatives, and a mapping's keys join the test's own. What `<<` merges is the weakest."""
    if depth > MOST_DEPTH:
        raise BenchError(f"a test nests more than {MOST_DEPTH} deep")
    tests: list[dict[str, str]] = [{}]
    merged = [each for key, value in pairs if key == "<<" for each in _listed(value)[::-1]]
    for key, value in [*(("<<", each) for each in merged), *(pair for pair in pairs if pair[0] != "<<")]:
        choices: list[dict[str, str]] = []
        for each in _listed(value):
            if next(steps) > MOST_STEPS or len(choices) * len(tests) > MOST_PROBLEMS:
                raise BenchError(f"a test multiplies out past the limit of {MOST_PROBLEMS} problems")
            if isinstance(each, str):
                choices.append({key: each})
            elif isinstance(each, list):
                choices += _multiplied([(key, each)], steps, depth + 1)
            else:  # `function: {matmul: types}` names the function too
                named = [("function", name) for name in each if key == "function"]
                choices += _multiplied([*each.items(), *named], steps, depth + 1)
        if not 0 < len(choices) * len(tests) <= MOST_PROBLEMS:
            raise BenchError(
                f"{key[:50]} multiplies a test out to no problem, or past the limit of {MOST_PROBLEMS}"
            )
        tests = [test | choice for test in tests for choice in choices]
    return tests


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _line(place: str, test: dict[str, str], repeats: int) -> Line | Refusal:
    if "activation_arg0" in test:  # logs count the arguments from zero
        test = {_ZERO_BASED.get(key, key): text for key, text in test.items()}
    calls, bias_stride = test.pop("call_count", "1"), test.pop("bias_stride", "0")
    unused = [key for key in test if _BOOKKEEPING.fullmatch(key)]
    try:
        if not re.fullmatch(r"[0-9]{1,18}", calls):
            raise BenchError(f"call_count cannot be {calls[:50]!r}: write a whole number")
        if bias_stride != "0":
            raise BenchError("bias_stride is not supported: one bias serves a whole batch")
        settings = dict(flags.read_setting(key, [text]) for key, text in test.items() if key not in unused)
    except BenchError as error:
        return Refusal(place, str(error))
    notes = (f"not part of a problem, so passed over: {', '.join(unused)}",) if unused else ()
    return Line(place, settings, repeats * int(calls), notes)
