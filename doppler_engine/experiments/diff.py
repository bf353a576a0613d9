"""How two runs differ: in their configs, files, surroundings and results."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from doppler_engine.config.load import config_sha256
from doppler_engine.config.root import UNHASHED, Config
from doppler_engine.config.tree import to_tree
from doppler_engine.engine.results import Result, Row, Score
from doppler_engine.experiments.receipt import Receipt, file_changes, has_same_kernels
from doppler_engine.experiments.store import StoredRun, result_line

OTHER_PROBE_VALUES = "the probes saw other values"

_ABSENT = object()


def shown(value: Any) -> str:
    text = "(absent)" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else text[:97] + "..."


def tree_changes(old: Any, new: Any, key: str = "") -> list[str]:
    """A line for each key that differs. Two choices of a group have other keys, so only their names are given."""
    if old == new:
        return []
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [f"{key}: {shown(old)} -> {shown(new)}"]
    names = ["name"] if key and old.get("name") != new.get("name") and old.keys() != new.keys() else old | new
    prefix = f"{key}." if key else ""
    return [
        line for name in names for line in tree_changes(old.get(name, _ABSENT), new.get(name, _ABSENT), prefix + name)
    ]


def config_changes(old: Config[Any], new: Config[Any]) -> list[str]:
    changes = tree_changes(to_tree(old) | dict.fromkeys(UNHASHED), to_tree(new) | dict.fromkeys(UNHASHED))
    is_reordered = not changes and config_sha256(old) != config_sha256(new)
    return ["task.schema: its keys are in another order"] if is_reordered else changes


def surroundings_changes(old: Receipt, new: Receipt) -> list[str]:
    lines = [line for key in ("arithmetic", "device", "packages") for line in tree_changes(old[key], new[key], key)]
    return lines + ["the kernels' source differs"] * (not has_same_kernels(old, new))


@dataclass
class ResultsDiff:
    samples: int = 0
    differing: int = 0
    first_parting: str = ""
    largest_gap: float = 0.0  # between log-probabilities of equal tokens
    is_exact: bool = True

    def __str__(self) -> str:
        return f"{self.differing} of {self.samples} samples differ; the first is {self.first_parting}"


def diff_results(
    old: Iterable[Row], new: Iterable[Row], tolerance: float | None, unknown: Mapping[str, Any]
) -> ResultsDiff:
    """With no tolerance, rows must have the same bytes. `unknown` are fields that one side was stored without."""
    if unknown:
        old, new = ((_with_fields(row, unknown) for row in rows) for rows in (old, new))
    diff = ResultsDiff()
    for first, second in zip_longest(old, new):
        diff.samples += 1
        if first and second and result_line(first) == result_line(second):
            continue
        diff.is_exact = False
        if parting := _parting(first, second, tolerance, diff):
            diff.differing += 1
            named = first or second
            diff.first_parting = diff.first_parting or f"id {shown(named.id)} sample {named.sample}, {parting}"
    return diff


def _with_fields(row: Row, values: Mapping[str, Any]) -> Row:
    return replace(row, **{name: value for name, value in values.items() if hasattr(row, name)})


def _parting(old: Row | None, new: Row | None, tolerance: float | None, diff: ResultsDiff) -> str | None:
    if not (old and new):
        return f"which only the {'first' if old else 'second'} run has"
    before, after = vars(old), vars(new)
    for name in ("id", "sample", "prompt_token_ids"):
        if before.get(name) != after.get(name):
            return f"where {tree_changes(before.get(name), after.get(name), name)[0]}"
    if (
        isinstance(old, Result | Score)
        and isinstance(new, Result | Score)
        and (parting := _token_parting(old, new, tolerance, diff))
    ):
        return parting
    if tolerance is not None:
        skipped = dict.fromkeys(old.INEXACT)
        before, after = before | skipped, _drawn_to(before | skipped, after | skipped, tolerance, diff)
    changes = tree_changes(before, after)
    if changes:
        return f"where {changes[0]}"
    return "where equal values are spelt differently, as 1 and 1.0 are" if tolerance is None else None


def _drawn_to(old: Any, new: Any, tolerance: float, diff: ResultsDiff) -> Any:
    """`new`, with each float that is within the tolerance of its counterpart in `old` replaced by that."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: _drawn_to(old.get(key), child, tolerance, diff) for key, child in new.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_drawn_to(*pair, tolerance, diff) for pair in zip(old, new, strict=True)]
    if isinstance(old, float) and isinstance(new, float) and abs(old - new) <= tolerance:
        diff.largest_gap = max(diff.largest_gap, abs(old - new))
        return old
    return new


def _token_parting(old: Result | Score, new: Result | Score, tolerance: float | None, diff: ResultsDiff) -> str | None:
    gap_at = None
    for index in range(max(len(old.token_ids), len(new.token_ids))):
        if old.token_ids[index : index + 1] != new.token_ids[index : index + 1]:
            later = f"at token {index}: {_token(old, index)} -> {_token(new, index)}"
            return f"{later}; log-probabilities part earlier, {gap_at}" if gap_at else later
        first, second = old.logprobs[index] or 0.0, new.logprobs[index] or 0.0
        diff.largest_gap = max(diff.largest_gap, abs(first - second))
        if abs(first - second) > (tolerance or 0) and not gap_at:
            gap_at = f"at token {index} {_token(old, index)}: log-probability {first!r} -> {second!r}"
    return gap_at


def _token(outcome: Result | Score, index: int) -> str:
    if index >= len(outcome.token_ids):
        return "the end"
    return f"{shown(outcome.token_texts[index])} ({outcome.token_ids[index]})"


@dataclass(frozen=True)
class Diff:
    sections: dict[str, list[str]]
    is_same: bool


def diff_runs(old: StoredRun, new: StoredRun) -> Diff:
    """Two runs are the same if their configs, files and results are. Speeds and devices are shown, but do not count."""
    diff = diff_results(old.results(), new.results(), None, old.newer_fields | new.newer_fields)
    edited = [f"{run.path / name} was edited after its run" for run in (old, new) for name in run.edited_files()]
    same_probes = old.config.probes == new.config.probes
    probes_differ = same_probes and old.receipt["probes_sha256"] != new.receipt["probes_sha256"]
    sections = {
        "config": config_changes(old.config, new.config),
        "files": edited + file_changes(old.receipt["files"], new.receipt["files"]),
        "device and versions": surroundings_changes(old.receipt, new.receipt),
        "metrics": tree_changes(_rounded(old), _rounded(new)),
        "results": [str(diff)] * bool(diff.differing) + [OTHER_PROBE_VALUES] * probes_differ,
    }
    return Diff(sections, not any(sections[name] for name in ("config", "files", "results")))


def _rounded(run: StoredRun) -> dict[str, object]:
    scalars = run.scalar_metrics
    return {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in scalars.items()}
