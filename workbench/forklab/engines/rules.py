"""Rule files: hipDNN's `engine_overrides`, in both versions, extended so that a rule can set knobs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab import env, logs
from forklab.engines.partition import Site
from forklab.engines.policy import Policy, Suggestion
from forklab.engines.region import Region
from forklab.engines.schedules import Schedules
from forklab.errors import GraphError, PolicyError
from forklab.graph import Tensor
from forklab.graph.documents import malformed_as_error, parse_object, read_text
from forklab.knobs import Choices
from forklab.knobs.knob import suggestion
from forklab.targets import Target

if TYPE_CHECKING:
    from forklab.engines.plan import Plan

ANY = -1

# hipDNN's name for each of our operations, and for its operands in our order.
_OPERATIONS = {
    "conv2d": ("conv_fprop", ("x", "w")),
    "matmul": ("matmul", ("a", "b")),
    "linear": ("matmul", ("a", "b")),
    "attention": ("sdpa_fwd", ("q", "k", "v", "attn_mask")),
    "softmax": ("softmax", ("x",)),
    "reduce": ("reduction", ("in",)),
}
_OPS = [*dict.fromkeys(name for name, _ in _OPERATIONS.values()), "layernorm", "rmsnorm", "pointwise"]
# Its numbers for the modes that a rule's `criteria` can name.
_REDUCTION_MODES = {"sum": 1, "min": 3, "max": 4, "mean": 6}
_POINTWISE_MODES = {
    "abs": 1, "add": 2, "where": 4, "eq": 6, "ge": 7, "gt": 8, "le": 9, "lt": 10, "ne": 11, "div": 12,
    "erf": 15, "exp": 16, "floor": 17, "gelu_tanh": 19, "gelu": 21, "cast": 23, "log": 24, "and": 25,
    "not": 26, "or": 27, "maximum": 28, "minimum": 29, "mul": 30, "neg": 31, "reciprocal": 32, "relu": 34,
    "rsqrt": 35, "sigmoid": 37, "sin": 38, "sqrt": 41, "sub": 42, "silu": 44, "tanh": 47,
}  # fmt: skip


@dataclass(frozen=True)
class Pattern:
    """An operand, or what a rule asks of one."""

    tensor_id: str
    dim: Sequence[int]
    stride: Sequence[int]

    def matches(self, operand: Pattern) -> bool:
        return _fits(self.dim, operand.dim) and (not self.stride or _fits(self.stride, operand.stride))


@dataclass(frozen=True)
class Rule:
    number: int
    op: str
    engine_name: str
    tensors: Sequence[Pattern]
    criteria: dict[str, int]
    knobs: Choices
    target: str
    kernel: str  # the hash of a region's graph

    def matches(self, region: Region, target: Target) -> bool:
        if self.target not in ("", target.name) or self.kernel not in ("", region.graph.key):
            return False
        op, operands, criteria = describe(region)
        if (
            op != self.op
            or len(operands) != len(self.tensors)
            or not self.criteria.items() <= criteria.items()
        ):
            return False
        named = {each.tensor_id: each for each in operands}
        for pattern, in_its_place in zip(self.tensors, operands, strict=True):
            operand = named.get(pattern.tensor_id) if pattern.tensor_id else in_its_place
            if operand is None or not pattern.matches(operand):
                return False
        return True


def _fits(wanted: Sequence[int], actual: Sequence[int]) -> bool:
    return len(wanted) == len(actual) and all(a in (ANY, b) for a, b in zip(wanted, actual, strict=True))


@lru_cache(maxsize=256)
def describe(region: Region) -> tuple[str, list[Pattern], dict[str, int]]:
    """A region's main operation as hipDNN sees it: its name, its operands and its criteria."""
    pointwise = [each for each in region.graph.nodes if each.op == "pointwise"]
    node = (region.anchors or pointwise or region.graph.outputs)[-1]
    operands: Sequence[Tensor] = node.inputs
    names: Sequence[str]
    criteria = {}
    if node.op == "norm":
        op = f"{node.attrs['kind']}norm"
        names = ["x", *["scale"] * node.attrs["has_weight"], *["bias"] * node.attrs["has_bias"]]
    elif node.op in _OPERATIONS:
        op, names = _OPERATIONS[node.op]
        operands = (node.inputs[0], node.inputs[1].T) if node.op == "linear" else operands
    else:
        op, names = "pointwise", ("in_0", "in_1", "in_2")
    if op in ("pointwise", "reduction"):
        modes = _POINTWISE_MODES if op == "pointwise" else _REDUCTION_MODES
        criteria = {f"{op}_mode": modes.get(node.attrs.get("fn", ""), 0)}
    pairs = zip(names, operands, strict=False)
    return op, [Pattern(f"{name}_tensor_uid", each.shape, each.strides) for name, each in pairs], criteria


@lru_cache(maxsize=1)
def _parse(text: str) -> list[Rule]:
    document = parse_object(text)
    version = document.get("version", 1)
    if version not in (1, 2):
        raise GraphError(f"its version is {version!r}; this forklab reads 1 and 2")
    rules = []
    for number, entry in enumerate(_field(document, "engine_overrides", list), 1):
        with malformed_as_error(f"rule {number}"):
            rules.append(_rule(number, entry, version))
    if unknown := next((rule for rule in rules if rule.op not in _OPS), None):
        logs.warn(f"rule {unknown.number} has the unknown op {unknown.op!r}; {suggestion(unknown.op, _OPS)}")
    return rules


def _field(table: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = table[key] if default is None else table.get(key, default)
    if not isinstance(value, kind):
        raise TypeError(f"{key} must be a {kind.__name__}, not {value!r:.40}")
    return value


def _rule(number: int, entry: dict[str, Any], version: int) -> Rule:
    tensors = [
        Pattern(
            _field(each, "tensor_id", str) if version == 2 else "",
            _field(each, "dim", list),
            _field(each, "stride", list, []),
        )
        for each in _field(entry, "tensors", list)
    ]
    if any(type(size) is not int for each in tensors for size in (*each.dim, *each.stride)):
        raise TypeError("dim and stride must hold whole numbers")
    knobs = _field(entry, "knobs", dict, {})
    if not all(isinstance(value, int | float | str) for value in knobs.values()):
        raise TypeError("a knob's value must be a number or a string")
    if version == 2 and len({each.tensor_id for each in tensors}) < len(tensors):
        raise ValueError("two tensors have one tensor_id")
    # Here epsilon is a number, not a tensor, and every norm is an inference.
    criteria = {
        key: mode for key, mode in _field(entry, "criteria", dict, {}).items() if key != "norm_fwd_phase"
    }
    return Rule(
        number,
        _field(entry, "op", str),
        _field(entry, "engine_name", str),
        [each for each in tensors if each.tensor_id != "epsilon_tensor_uid"],
        criteria,
        knobs,
        _field(entry, "target", str, ""),
        _field(entry, "kernel", str, ""),
    )


def _first_match(regions: Iterable[Region], target: Target) -> tuple[Rule, str] | str:
    """The first rule that matches and its place, or why there is none. The file is read at every call."""
    path = env.rule_file()
    if path is None:
        return "FORKLAB_HEUR_CONFIG_PATH is not set"
    try:
        with malformed_as_error(f"the rule file {path}"):
            rules = _parse(read_text(path))
    except GraphError as error:
        logs.warn(f"passed over {error}")
        return str(error)
    for rule in rules:
        if any(rule.matches(region, target) for region in regions):
            return rule, f"rule {rule.number} of {path}"
    return f"no rule of {path} matches"


class Config(Policy):
    """Follows the first matching rule in the file at `FORKLAB_HEUR_CONFIG_PATH`."""

    name = "SelectionHeuristic::Config"
    warns = True

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        found = _first_match([schedules.region], schedules.target)
        if isinstance(found, str):
            return found
        rule, place = found
        by_id = {str(each.id): name for name, each in schedules.catalog.engines.items()}
        return [Suggestion({**rule.knobs, "ENGINE": by_id.get(rule.engine_name, rule.engine_name)}, place)]

    def rank_fusions(self, site: Site, target: Target) -> Iterable[Suggestion] | str:
        found = _first_match(site.regions.values(), target)
        if isinstance(found, str) or "FUSE" not in found[0].knobs:
            return ""
        return [Suggestion({"FUSE": found[0].knobs["FUSE"]}, found[1])]


def save_rules(path: str | os.PathLike[str], *results: Plan | Any) -> None:
    """Writes a rule file that reproduces these plans, or the best plan of each of these studies."""
    rules: dict[tuple[Target, str], object] = {}
    for plan in (getattr(each, "best", each) for each in results):
        if not hasattr(plan, "decisions"):
            raise PolicyError(f"save_rules takes plans and studies, not {plan!r:.60}")
        for decision in plan.decisions:
            region, knobs = decision.schedules.region, dict(decision.leaf)
            op, operands, _ = describe(region)
            rule = {
                "op": op,
                "engine_name": knobs.pop("ENGINE"),
                "tensors": [vars(each) for each in operands],
            }
            rule |= {"target": plan.target.name, "kernel": region.graph.key, "knobs": knobs}
            rules.setdefault((plan.target, region.graph.key), rule)
    lines = ",\n".join(json.dumps(rule) for rule in rules.values())
    try:
        Path(path).write_text(f'{{"version": 2, "engine_overrides": [\n{lines}\n]}}\n', encoding="utf-8")
    except OSError as error:
        raise PolicyError(f"cannot write {path}: {error.strerror}") from None
