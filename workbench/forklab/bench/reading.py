"""Pasted text and files as distinct problems with their counts. A bad line costs only itself."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

from forklab.bench import flags
from forklab.bench.flags import Settings
from forklab.bench.problem import Problem, Refusal, problem_of
from forklab.errors import BenchError

MOST_BYTES = 256 * 2**20
MOST_PROBLEMS = 10_000

_PROGRAM = re.compile(r"(?:hipblaslt-bench(?:\.exe)?|forklab bench)[\"']?(?=\s+[-\\^`]|\s*$)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_END = re.compile(r"\s(?:#|\||\d?>|&|\"?https?://)|;")  # what follows a command in a shell or a table
_UNIQ_COUNT = re.compile(r"\s*([0-9]{1,18})\s+(?:\S*[/\\])?")
_VARIABLE = re.compile(r"\b([A-Z][A-Z0-9_]{2,80})=")


class Line(NamedTuple):
    """One problem as it was written."""

    place: str
    settings: Settings
    calls: int = 1
    notes: tuple[str, ...] = ()


@dataclass
class Listing:
    """What a text holds. `notes` say what was passed over."""

    problems: list[Problem] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def text_of(file: IO[bytes], name: object) -> str:
    content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise BenchError(
            f"{name} is larger than the limit of {MOST_BYTES >> 20} MiB: sort | uniq -c shrinks a log"
        )
    return content.decode(json.detect_encoding(content), "replace")  # UTF-8 or UTF-16, with or without a mark


def read_file(path: Path, overrides: Settings, *, is_yaml: bool = False) -> Listing:
    try:
        with path.open("rb") as file:
            return read(text_of(file, path), overrides, is_yaml=is_yaml, folder=path.parent)
    except OSError as error:
        raise BenchError(f"cannot read {error.filename}: {error.strerror}") from None


def read(text: str, overrides: Settings, *, is_yaml: bool = False, folder: Path | None = None) -> Listing:
    """Commands, or else YAML. A YAML file's includes are looked for in `folder`."""
    from forklab.bench import yaml_lists

    listing, text = Listing(), "\n".join(_COLOUR.sub("", text.removeprefix("\ufeff")).splitlines())
    if is_yaml or yaml_lists.looks_like_yaml(text):
        lines = yaml_lists.lines_of(text, folder, listing.notes)
    else:
        lines = _command_lines(text, listing.notes)
    _collect(lines, overrides, listing)
    if not listing.problems and not listing.refusals:
        raise BenchError("found no hipblaslt-bench command and no YAML problem")
    return listing


def _collect(lines: Iterable[Line | Refusal], overrides: Settings, listing: Listing) -> None:
    found: dict[Problem, Problem] = {}
    for line in lines:
        if len(found) + len(listing.refusals) >= MOST_PROBLEMS:
            raise BenchError(f"there are more than {MOST_PROBLEMS} distinct problems, which is the limit")
        if isinstance(line, Refusal):
            listing.refusals.append(line)
            continue
        try:
            problem = problem_of(line.settings, overrides, 0, line.place)
        except BenchError as error:
            listing.refusals.append(Refusal(line.place, str(error)))
            continue
        first = found.get(problem, problem)
        notes = tuple(dict.fromkeys(first.notes + problem.notes + line.notes))
        found[problem] = replace(first, count=(first.count or 0) + line.calls, notes=notes)
    listing.problems += found.values()


def _command_lines(text: str, notes: list[str]) -> Iterator[Line | Refusal]:
    counted: dict[str, tuple[int, int, set[str]]] = {}  # a log repeats itself, so each text is read once
    for number, prefix, command in _commands(text, notes):
        first, count, variables = counted.get(command, (number, 0, set()))
        uniq = _UNIQ_COUNT.fullmatch(re.sub(r"\w+=\S*\s+", "", prefix))
        counted[command] = (
            first,
            count + (int(uniq[1]) if uniq else 1),
            variables | {*_VARIABLE.findall(prefix)},
        )
    for command, (number, count, variables) in counted.items():
        unused = tuple(f"{name} is not set by a pasted line; {_advice(name)}" for name in sorted(variables))
        try:
            yield Line(f"line {number}", flags.read_words(words_of(command)), count, unused)
        except BenchError as error:
            yield Refusal(f"line {number}", str(error))


def _advice(variable: str) -> str:
    ours = variable.replace("HIPBLASLT_", "FORKLAB_").replace("_EFF", "_PERF")
    return f"set {ours} yourself" if ours.startswith("FORKLAB_BENCH_") else "it has no effect"


def words_of(command: str) -> list[str]:
    return [word for each in command.split() if (word := each.strip("\"'`\\^"))]


def _commands(text: str, notes: list[str]) -> Iterator[tuple[int, str, str]]:
    """(line number, what stands before the program's name, the flags) of each command, however it wraps."""
    start, prefix, command, is_open, is_named, noise = 0, "", "", False, False, 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        before, *rest = _PROGRAM.split(line) if not line.lstrip().startswith("#") else [""]
        words = [] if rest else words_of(before)
        if is_open and words and _continues(command[-2000:], words, is_named):
            command += " " + _END.split(line, maxsplit=1)[0]
            continue
        is_named = bool(rest)
        if words and flags.name_of(words[0]):  # flags alone, with no program's name
            before, rest = "", [line]
        is_open, noise = bool(rest), noise + (not rest)
        for each in rest:  # processes that share a log can share a line
            if words_of(command):
                yield start, prefix, command
            start, prefix, command, before = number, before[-500:], _END.split(each, maxsplit=1)[0], ""
    if words_of(command):
        yield start, prefix, command
    if noise:
        notes.append(f"passed over {noise} line{'s' * (noise > 1)} with no command")


def _continues(command: str, words: list[str], is_named: bool) -> bool:
    """Whether a line with no program's name is the rest of the command above it."""
    earlier = words_of(command)
    awaited = flags.name_of(earlier[-1]) if earlier and "=" not in earlier[-1] else None
    if command.rstrip().endswith(("\\", "^")) or (awaited and not flags.stands_alone(awaited)):
        return True
    if flags.is_flag(words[0]):  # a misspelt flag is the command's fault, and "--kernel name:" is output
        starts_anew = not is_named and words[0] in earlier
        return not starts_anew and not any(each.endswith(":") for each in words)
    is_value = bool(awaited) and words[0].lower() in ("0", "1", "2", "true", "false")
    return is_value or sum(flags.name_of(each) is not None for each in words) > 1
