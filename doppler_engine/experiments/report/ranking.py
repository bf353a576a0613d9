"""What a sweep's page leads with: the ranking, each key's effect, and a heat map."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from doppler_engine.experiments.comparison import Effect, Ranking, Standing
from doppler_engine.experiments.report.disagreements import find_disagreements
from doppler_engine.experiments.report.layer_maps import intervention_map
from doppler_engine.experiments.report.metrics import Metric
from doppler_engine.experiments.report.plots import Panel, Plot, linear_axis
from doppler_engine.experiments.sweep.record import SweepRecord
from doppler_engine.experiments.values import Labels, TableRow, grouped, is_number, order

MOST_STANDINGS = 50
MOST_LEVELS = 16
_HEAT_STEPS = 8


class Curve(NamedTuple):
    panel: Panel
    plot: Plot


class HeatCell(NamedTuple):
    mean: float
    heat: int  # from 0 for the worst to _HEAT_STEPS for the best
    interval: tuple[float, float] | None


class HeatMap(NamedTuple):
    down: list[str]
    across: list[str]
    columns: list[str]
    rows: list[tuple[str, list[HeatCell | None]]]
    is_averaged: bool


class RankingView:
    def __init__(self, sweep: SweepRecord, ranking: Ranking) -> None:
        self.ranking, self.effects = ranking, ranking.effects
        self.standings = ranking.standings[:MOST_STANDINGS]
        self.labels = Labels([each.settings for each in ranking.standings], ranking.keys)
        self.disagreements = find_disagreements(sweep, ranking)
        self.layer_map = intervention_map(sweep, ranking)
        shown = [*self.standings, *(each for effect in self.effects for each in self.levels(effect))]
        ends = [end for each in shown for end in each.interval or (each.mean,)]
        self._axis = linear_axis(min(ends), max(ends))
        self.ticks = [(f"{place:.1%}", text) for place, text in self._axis.ticks]

    def place(self, value: float) -> str:
        """On the axis that every bar shares."""
        return f"{self._axis.place(value):.1%}"

    def levels(self, effect: Effect) -> list[Standing]:
        return effect.standings[:MOST_LEVELS]

    def name(self, settings: TableRow) -> str:
        return " · ".join(self.labels.value(settings, key) for key in settings)

    def curve(self, effect: Effect) -> Curve | None:
        """Three or more numbers have an order that a ranking would hide."""
        key, metric = effect.keys[0], self.ranking.metric
        if len(effect.standings) < 3 or not all(is_number(each.settings[key]) for each in effect.standings):
            return None
        rows = [
            each.settings
            | {"job": each.jobs[0], "jobs": each.jobs, metric: each.mean}
            | dict(zip((f"{metric}_low", f"{metric}_high"), each.interval or (), strict=False))
            for each in sorted(self.ranking.standings, key=lambda each: each.jobs)
        ]
        panel = Panel(key, [key, *(other for other in self.ranking.keys if other not in effect.keys)], rows)
        return next((Curve(panel, plot) for plot in panel.plots([Metric(metric)])), None)

    def heat_map(self) -> HeatMap | None:
        """Of the two keys with the largest effects. The one with longer names runs down."""
        if self.layer_map:
            return None
        if len(pair := [each for each in self.effects if len(each.standings) <= MOST_LEVELS][:2]) < 2:
            return None
        down, across = sorted(pair, key=lambda effect: -sum(len(self.name(each.settings)) for each in effect.standings))
        keys = [*down.keys, *across.keys]
        rows = [each.settings | {"": each} for each in self.ranking.standings]
        cells = {_identity(alike[0], keys): [row[""] for row in alike] for alike in grouped(rows, keys)}
        means = {identity: fmean(each.mean for each in alike) for identity, alike in cells.items()}
        worst, best = sorted((min(means.values()), max(means.values())), reverse=self.ranking.lower_is_better)
        if worst == best:
            return None

        def cell(settings: TableRow) -> HeatCell | None:
            if not (alike := cells.get(identity := _identity(settings, keys))):
                return None
            heat = round(_HEAT_STEPS * (means[identity] - worst) / (best - worst))
            return HeatCell(means[identity], heat, None if alike[1:] else alike[0].interval)

        lines, columns = _in_order(down), _in_order(across)
        table = [(self.name(line), [cell(line | column) for column in columns]) for line in lines]
        return HeatMap(down.keys, across.keys, list(map(self.name, columns)), table, len(cells) < len(rows))


def _identity(settings: TableRow, keys: Sequence[str]) -> tuple[object, ...]:
    return tuple(order(settings[key]) for key in keys)


def _in_order(effect: Effect) -> list[dict[str, object]]:
    """Numbers rise, and other values stay ranked."""
    return sorted((each.settings for each in effect.standings), key=lambda each: order(each[effect.keys[0]])[:2])
