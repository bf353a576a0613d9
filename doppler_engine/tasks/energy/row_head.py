"""The energy row head: each row's features relax towards a manifest's weights, and are then scored."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.config.root import Config
from doppler_engine.config.schema import find_faults
from doppler_engine.engine.records import RecordKind, located
from doppler_engine.errors import InputError, RunError, refuse
from doppler_engine.tasks.data.records import read_records
from doppler_engine.tasks.energy.config import DescentConfig, EnergyConfig, LoopConfig, RowHeadConfig, StateDtype
from doppler_engine.tasks.energy.relaxation import STORED_AS, L2Rows, RelaxationSpec, State
from doppler_engine.tasks.energy.report import ScoredRow
from doppler_engine.tasks.energy.task import EnergyTask
from doppler_engine.tasks.task import RunContext
from doppler_engine.textfile import read_json_object

_ROW_RECORD = RecordKind("energy_row_record.json", (("features",),), (), (), "features", (int, float))
_FURTHER_HEADS = {"local": "localHead", "tree": "treeHead", "consistency": "consistencyHead"}


class Head(NamedTuple):
    feature_ids: list[str]
    weights: State
    bias: float
    scale: float


class FeatureRow(NamedTuple):
    id: str | int
    features: State
    metadata: Any


def read_input(problem: RowHeadConfig, dtype: StateDtype) -> tuple[Head, list[FeatureRow]]:
    head = _read_head(Path(problem.manifest), problem.head, dtype)
    return head, _read_rows(Path(problem.data), head, dtype)


def _read_head(path: Path, name: str, dtype: StateDtype) -> Head:
    """Every head in the manifest is checked, whichever is asked for."""
    manifest = read_json_object(path)
    if faults := find_faults(manifest, "energy_head_manifest.json"):
        raise InputError(f"{path}: " + "; ".join(f"{key} {problem}" for key, problem in faults))
    heads: dict[str, Any] = {"main": manifest | {"scale": 1}}
    heads |= {own: manifest[key] for own, key in _FURTHER_HEADS.items() if key in manifest}
    for own, head in heads.items():
        if len(head["weights"]) != len(head["featureIds"]):
            raise InputError(
                f"{path}: the {own} head has {len(head['weights'])} weights for {len(head['featureIds'])} featureIds"
            )
    if name not in heads:
        raise refuse("task.problem.head", f"{path} has no {name} head (it has: {', '.join(heads)})")
    head = heads[name]
    with located(str(path)):
        weights = _stored(head["weights"], dtype)
    return Head(head["featureIds"], weights, head["bias"], head["scale"])


def _read_rows(path: Path, head: Head, dtype: StateDtype) -> list[FeatureRow]:
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        raise refuse("task.problem.data", f"{path} is not an existing .jsonl file")
    rows: dict[str | int, FeatureRow] = {}
    for number, (line, unchecked) in enumerate(read_records(path, _ROW_RECORD)):
        with located(f"{path}, line {line}"):
            record = _ROW_RECORD.checked(unchecked)
            features = _stored(_in_order(record["features"], head.feature_ids), dtype)
            if (name := record.get("id", number)) in rows:
                raise InputError(f"an earlier row has the id {name!r} too")
        rows[name] = FeatureRow(name, features, record.get("metadata"))
    if not rows:
        raise InputError(f"{path} holds no rows")
    return list(rows.values())


def _in_order(features: list[float] | Mapping[str, float], ids: list[str]) -> list[float]:
    """A mapping may also hold the features of the manifest's other heads."""
    if isinstance(features, list):
        if len(features) != len(ids):
            raise InputError(f"features lists {len(features)} values, but the head has {len(ids)} featureIds")
        return features
    if missing := [name for name in ids if name not in features]:
        raise InputError(f"features lacks {missing[0]!r}, which the head needs")
    return [features[name] for name in ids]


def _stored(values: list[float], dtype: StateDtype) -> State:
    largest = float(np.finfo(STORED_AS[dtype]).max)
    if (found := max(map(abs, values))) > largest:
        raise InputError(f"{found:g} is beyond the {largest:g} that task.dtype={dtype} can hold")
    return np.array(values, np.float64).astype(STORED_AS[dtype])


class ScoreRows(EnergyTask):
    """All rows are one state, and nothing is read back until their last step."""

    def __init__(self, config: Config[EnergyConfig], context: RunContext) -> None:
        super().__init__(config, context)
        problem = config.task.problem
        assert problem.name == "row_head"
        self._problem, self.inputs, self.model_files = problem, (Path(problem.data),), (Path(problem.manifest),)
        self._head, self._rows = read_input(problem, config.task.dtype)
        self.sample_count = len(self._rows)
        self.initial = np.concatenate([row.features for row in self._rows])
        self.spec = RelaxationSpec(
            energy=L2Rows(len(self.initial), self._head.weights, scale=1.0),
            dtype=config.task.dtype,
            optimizer=DescentConfig("descent", problem.step_size),
            clamp=None,
            loop=LoopConfig(problem.steps, 0, None, None, history_every=1, readback_every=problem.steps + 1),
        )

    def run(self, wanted: range, folder: Path | None) -> Iterator[ScoredRow]:
        # A rank needs every row, whichever are wanted.
        self.relax()
        head, rows = self._head, self._rows
        squares, products = self.relaxation.read_row_sums().astype(np.float64).T
        if not (is_finite := np.isfinite(products)).all():
            raise RunError(f"the logit of row {rows[is_finite.argmin()].id!r} overflowed; use smaller values")
        energies = squares / len(head.weights)
        logits = (products + head.bias - self._problem.energy_scale * energies).tolist()
        scores = [self._score(logit) for logit in logits]
        ranked = sorted(range(len(rows)), key=lambda at: (-scores[at], isinstance(rows[at].id, str), rows[at].id))
        ranks = {at: rank for rank, at in enumerate(ranked, start=1)}
        for at in wanted:
            yield ScoredRow(rows[at].id, 0, ranks[at], scores[at], logits[at], float(energies[at]), rows[at].metadata)

    def _score(self, logit: float) -> float:
        if self._problem.activation == "linear":
            return logit * self._head.scale
        sigmoid = math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # neither exp can overflow
        return min(1.0, max(0.0, sigmoid * self._head.scale))

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        rows = list(rows)
        return {"energy": fmean(row.energy for row in rows), "mean_row_score": fmean(row.score for row in rows)}
