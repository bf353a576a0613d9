"""`doppler compare`: which of two runs is better, or which configuration of a sweep, and is that beyond noise?"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from doppler_engine.errors import InputError
from doppler_engine.experiments.question_table import CompareOptions, QuestionId, QuestionTable, read_table
from doppler_engine.experiments.significance import PerQuestion, against_best, paired_test
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep.record import SummaryRow, SweepRecord, is_sweep, job_run, summary_row
from doppler_engine.experiments.values import (
    SEED,
    Labels,
    TableRow,
    counted,
    figure_text,
    grouped,
    interval_text,
    order,
)
from doppler_engine.tasks.intervals import ALPHA, Interval

_MOST_LISTED = 12


@dataclass(frozen=True)
class _Compared:
    metric: str
    is_share: bool
    lower_is_better: bool
    questions: int
    clusters: int | None
    notes: list[str]

    def figure(self, value: float, *, signed: bool = False) -> str:
        return figure_text(value, self.is_share, signed=signed)

    def ends(self, interval: Interval | None, *, signed: bool = False) -> str:
        return interval_text(interval, self.is_share, signed=signed)

    @property
    def basis(self) -> str:
        return counted(self.questions, "question") + (
            f" in {counted(self.clusters, 'cluster')}" if self.clusters else ""
        )

    def _reach(self, detectable: float | None) -> str:
        if detectable is None:
            return f"With only {self.basis}, hardly any difference could show."
        return f"With {self.basis}, a difference must be about {self.figure(detectable)} to show."


def _compared(table: QuestionTable, notes: Sequence[str] = ()) -> dict[str, Any]:
    clusters = None if table.clusters is None else int(table.clusters.max()) + 1
    shared = {name: getattr(table, name) for name in ("metric", "is_share", "lower_is_better")}
    return shared | {"questions": len(table.ids), "clusters": clusters, "notes": [*notes, *table.notes]}


def p_text(p_value: float) -> str:
    """Never rounded across the level at which it is judged."""
    digits = 4 if round(p_value, 3) == ALPHA else 3
    return "< 0.001" if p_value < 0.001 else f"{p_value:.{digits}f}"


def _p_clause(p_value: float) -> str:
    return f"p {'= ' * (p_value >= 0.001)}{p_text(p_value)}"


@dataclass(frozen=True)
class RunFigure:
    dir: str
    mean: float
    interval: Interval | None


@dataclass(frozen=True)
class Comparison(_Compared):
    """Of two runs. The difference is B minus A, and wins and losses are B's."""

    a: RunFigure
    b: RunFigure
    difference: float
    interval: Interval | None
    p_value: float
    test: str
    detectable: float | None
    wins: int
    losses: int
    won: list[QuestionId] = field(repr=False)
    lost: list[QuestionId] = field(repr=False)

    @property
    def verdict(self) -> str:
        if self.p_value < ALPHA:
            better = "B" if (self.difference > 0) != self.lower_is_better else "A"
            gap = f"by {self.figure(abs(self.difference))} in {self.metric}"
            return f"{better} is better, beyond noise: {gap} ({_p_clause(self.p_value)})."
        reach = self._reach(self.detectable)
        return f"The difference in {self.metric} is within noise ({_p_clause(self.p_value)}). {reach}"

    def as_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict} | asdict(self)

    def __str__(self) -> str:
        rows = [["", self.metric, "95% interval", ""]]
        rows += [
            [name, self.figure(run.mean), self.ends(run.interval), run.dir]
            for name, run in (("A", self.a), ("B", self.b))
        ]
        method = f"{self.test} test on {self.basis}"
        rows.append(["B - A", self.figure(self.difference, signed=True), self.ends(self.interval, signed=True), method])
        flips = [
            f"B is {word} on {len(ids):,}: {_listed(ids)}"
            for word, ids in (("better", self.won), ("worse", self.lost))
            if ids
        ]
        return _paragraphs([self.verdict], _aligned(rows), flips, [f"note: {note}" for note in self.notes])


def compare_runs(first: Path, second: Path, options: CompareOptions) -> Comparison:
    for path in (first, second):
        if is_sweep(path):
            raise InputError(f"{path} is a sweep; compare it alone, or name one of its jobs, such as {path / '0'}")
    table = read_table([[StoredRun(first)], [StoredRun(second)]], options)
    a, b = table.columns
    test = paired_test(a, b, table.clusters, is_share=table.is_share)
    gains = np.round((b.values - a.values) * (-1 if table.lower_is_better else 1), 12)
    won, lost = ([table.ids[place] for place in np.flatnonzero(flipped)] for flipped in (gains > 0, gains < 0))
    ours, theirs = (column.estimate(table.clusters, is_share=table.is_share) for column in (a, b))
    return Comparison(
        **_compared(table),
        a=RunFigure(str(first), ours.mean, ours.interval),
        b=RunFigure(str(second), theirs.mean, theirs.interval),
        difference=test.difference,
        interval=test.interval,
        p_value=test.p_value,
        test=test.name,
        detectable=test.detectable,
        wins=len(won),
        losses=len(lost),
        won=won,
        lost=lost,
    )


@dataclass(frozen=True)
class Standing:
    """A place in a ranking. The difference is this minus the best, which itself has none."""

    rank: int
    settings: dict[str, Any]
    label: str
    jobs: list[int]
    mean: float
    interval: Interval | None
    difference: float | None = None
    difference_interval: Interval | None = None
    p_value: float | None = None  # with Holm's correction
    detectable: float | None = None

    @property
    def is_behind(self) -> bool:
        """Beyond noise."""
        return self.p_value is not None and self.p_value < ALPHA


@dataclass(frozen=True)
class Effect:
    """The values of a key, or of paired keys, each averaged over the other keys and ranked."""

    keys: list[str]
    size: float  # from the worst value to the best
    is_balanced: bool  # each value ran with the same settings of the other keys
    standings: list[Standing]


@dataclass(frozen=True)
class Ranking(_Compared):
    """Of a sweep's configurations, best first."""

    keys: list[str]
    standings: list[Standing]
    effects: list[Effect]
    table: QuestionTable = field(repr=False, compare=False)  # with its columns in the standings' order

    @property
    def verdict(self) -> str:
        return " ".join(filter(None, (self.standings[0].label, *self.finding(self.standings))))

    def finding(self, standings: Sequence[Standing]) -> tuple[str, str]:
        """What to say after the first one's label, and the figures behind that."""
        best, *others = standings
        score = f"{self.metric} {self.figure(best.mean)}"
        if not others:
            only = "is the only configuration." if best.label else "There is only one configuration."
            interval = f" (95% interval {self.ends(best.interval)})" if best.interval else ""
            return only, f"It has {score}{interval} on {self.basis}."
        gap = self.figure(abs(others[0].difference or 0))
        if not (close := [other for other in others if not other.is_behind]):
            weakest = _p_clause(max(other.p_value or 0 for other in others))
            return "is best, beyond noise.", f"It has {score}, {gap} ahead of the next ({weakest}, {self.basis})."
        lead = "ties for first" if others[0].rank == 1 else "leads"
        if len(close) < len(others):
            claim = (
                f"{lead}, but {len(close):,} of the {len(others):,} others {'are' if close[1:] else 'is'} within noise."
            )
        else:
            claim = f"{lead}, but {'all the others are' if close[1:] else 'the other is'} within noise."
        ahead = f", {gap} ahead of the next" * (others[0].rank > 1)
        return claim, f"It has {score}{ahead}. {self._reach(close[0].detectable)}"

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "table"}
        nested = {name: list(map(asdict, fields[name])) for name in ("standings", "effects")}
        return {"verdict": self.verdict} | fields | nested

    def __str__(self) -> str:
        labels = Labels([standing.settings for standing in self.standings], self.keys)
        rows = [["rank", self.metric, "95% interval", "behind", "p (Holm)", "jobs", *self.keys]]
        for each in self.standings:
            test = ["", ""] if each.p_value is None else [self.figure(abs(each.difference or 0)), p_text(each.p_value)]
            jobs = ",".join(map(str, each.jobs[:3])) + ",..." * (len(each.jobs) > 3)
            values = [labels.value(each.settings, key) for key in self.keys]
            rows.append([str(each.rank), self.figure(each.mean), self.ends(each.interval), *test, jobs, *values])
        effects = [
            [f"{effect.standings[0].label} {self.finding(effect.standings)[0]}"]
            + [
                f"  {self.figure(each.mean)}  {'  '.join(labels.value(each.settings, key) for key in effect.keys)}"
                for each in effect.standings[:_MOST_LISTED]
            ]
            + ["  ..."] * (len(effect.standings) > _MOST_LISTED)
            for effect in self.effects
        ]
        by_key = ["Each key, averaged over the others:", *chain(*effects)] if len(effects) > 1 else []
        claim, figures = self.finding(self.standings)
        verdict = [f"{self.standings[0].label} {claim}".lstrip(), figures]
        return _paragraphs(verdict, _aligned(rows), by_key, [f"note: {note}" for note in self.notes])


def rank_sweep(sweep: SweepRecord, options: CompareOptions, rows: Sequence[SummaryRow] | None = None) -> Ranking:
    """`rows` are the sweep's summary, if it has been read already."""
    rows = rows or [summary_row(sweep, job) for job in sweep.jobs]
    if not (complete := [row for row in rows if row["status"] == "complete"]):
        raise InputError(f"the sweep in {sweep.path} has no complete job")
    notes = []
    if missing := [str(row["job"]) for row in rows if row["status"] != "complete"]:
        notes.append(f"{counted(len(missing), 'job')} failed or did not run, and cannot count: {_listed(missing)}")
    keys = [key for key in sweep.space.keys if key != SEED]
    # A search may repeat a job, which must not count as a second seed.
    pools = [[alike[0] for alike in grouped(pool, [SEED])] for pool in grouped(complete, keys)]
    table = read_table([[job_run(sweep, row["job"]) for row in pool] for pool in pools], options)
    ranker = _Ranker(table, pools, keys)
    standings, columns = ranker.ranked(keys)
    dimensions = [own for each in sweep.space.dimensions if (own := [key for key in each.keys if key != SEED])]
    effects = [effect for own in dimensions if len((effect := ranker.effect(own)).standings) > 1]
    if unbalanced := [", ".join(effect.keys) for effect in effects if not effect.is_balanced]:
        notes.append(f"not every combination ran, so the effect of {' and of '.join(unbalanced)} is mixed with others")
    effects.sort(key=lambda effect: -effect.size)
    ordered = replace(table, columns=columns)
    return Ranking(**_compared(table, notes), keys=keys, standings=standings, effects=effects, table=ordered)


class _Ranker:
    """`pools` has the summary rows of each of the table's columns."""

    def __init__(self, table: QuestionTable, pools: list[list[TableRow]], keys: list[str]) -> None:
        self._table, self._keys = table, keys
        self._labels = Labels([pool[0] for pool in pools], keys)
        self._configurations = [
            {**pool[0], "jobs": [row["job"] for row in pool], "column": column}
            for pool, column in zip(pools, table.columns, strict=True)
        ]

    def ranked(self, keys: list[str]) -> tuple[list[Standing], list[PerQuestion]]:
        """The configurations that agree on `keys` are averaged."""
        table, sign = self._table, 1 if self._table.lower_is_better else -1
        groups = grouped(self._configurations, keys)
        columns = [_averaged([each["column"] for each in group]) for group in groups]
        estimates = [column.estimate(table.clusters, is_share=table.is_share) for column in columns]
        scores = [round(sign * estimate.mean, 12) for estimate in estimates]
        places = sorted(range(len(groups)), key=scores.__getitem__)
        columns = [columns[place] for place in places]
        tests = against_best(columns[0], columns[1:], table.clusters, is_share=table.is_share)
        ranks = np.searchsorted(np.sort(scores), scores) + 1
        standings = [
            Standing(
                int(ranks[place]),
                settings := {key: groups[place][0][key] for key in keys},
                self._labels.settings(settings),
                sorted(job for each in groups[place] for job in each["jobs"]),
                estimates[place].mean,
                estimates[place].interval,
                *((test.difference, test.interval, test.p_value, test.detectable) if test else ()),
            )
            for place, test in zip(places, [None, *tests], strict=True)
        ]
        return standings, columns

    def effect(self, keys: list[str]) -> Effect:
        standings, _ = self.ranked(keys)
        others = [key for key in self._keys if key not in keys]
        met = {
            frozenset(tuple(order(each[key]) for key in others) for each in group)
            for group in grouped(self._configurations, keys)
        }
        return Effect(keys, abs(standings[0].mean - standings[-1].mean), len(met) == 1, standings)


def _averaged(columns: list[PerQuestion]) -> PerQuestion:
    if len(columns) == 1:
        return columns[0]
    weights = sum(column.weights for column in columns)
    totals = sum(column.values * column.weights for column in columns)
    return PerQuestion(np.asarray(totals / weights), np.asarray(weights / len(columns)))


def compare_folders(first: Path, second: Path | None, options: CompareOptions) -> Comparison | Ranking:
    if second is not None:
        return compare_runs(first, second, options)
    if not is_sweep(first):
        StoredRun(first)  # which says so if it is no run either
        raise InputError(f"{first} is one run; name a second to compare it with, or a sweep's folder")
    return rank_sweep(SweepRecord.open(first), options)


def _listed(names: Sequence[QuestionId]) -> str:
    first = (str(name) if str(name).isprintable() else repr(name) for name in names[:_MOST_LISTED])
    return ", ".join(first) + ", ..." * (len(names) > _MOST_LISTED)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _paragraphs(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
