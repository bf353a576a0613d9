"""The jobs that a sweep can make. It holds all that it needs, so later edits to files cannot reach it."""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from doppler_engine.config.compose import groups
from doppler_engine.config.load import Composed, finish
from doppler_engine.config.migrate import migrate
from doppler_engine.config.overrides import apply_values, keys_set
from doppler_engine.config.root import Config

Point = dict[str, Any]


@dataclass(frozen=True)
class Dimension:
    """Keys that vary together, and their values at each step. An interval has one key and no steps."""

    keys: list[str]
    steps: list[list[Any]]
    interval: str | None
    is_ordered: bool


@dataclass(frozen=True)
class SweepSpace:
    dimensions: list[Dimension]
    drafts: dict[str, Composed]  # by `draft_key`, with the fixed overrides applied
    origins: dict[str, str]  # the folder of each swept key whose values a file gave
    cwd: str

    @property
    def keys(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.keys]

    def grid(self) -> Iterator[Point]:
        """As in Hydra, the last dimension varies fastest."""
        for steps in product(*(dimension.steps for dimension in self.dimensions)):
            yield dict(zip(self.keys, (value for step in steps for value in step), strict=True))

    def config(self, point: Point) -> Config:
        composed = deepcopy(self.drafts[choices_key(point)])
        migrate(composed.tree)
        values = [(key, value) for key, value in point.items() if key not in swept_choices(point)]
        faults = apply_values(composed.tree, composed.origins, deepcopy(values))
        for key, value in values:
            if key in self.origins:
                composed.origins.update(dict.fromkeys(keys_set(key, [value]), self.origins[key]))
        return finish(composed, (), faults, Path(self.cwd))

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        dimensions = [Dimension(**dimension) for dimension in stored["dimensions"]]
        return cls(
            dimensions,
            {key: Composed(**each) for key, each in stored["drafts"].items()},
            stored["origins"],
            stored["cwd"],
        )


def swept_choices(point: Point) -> dict[str, str]:
    return {key: str(value) for key, value in point.items() if key in groups() and not isinstance(value, dict | list)}


def choices_key(point: Point) -> str:
    return json.dumps(swept_choices(point), sort_keys=True)
