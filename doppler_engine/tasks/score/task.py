"""Scoring each record, alone or beside a reference model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

from doppler_engine.config.root import Config, decided
from doppler_engine.config.sections import ShardConfig
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.records import SCORE_RECORD, located
from doppler_engine.engine.results import Row, Score
from doppler_engine.engine.scoring import ScoreItem, Scorer
from doppler_engine.engine.sizing import Workload
from doppler_engine.tasks.data.dataset import pinned
from doppler_engine.tasks.data.records import RecordSource
from doppler_engine.tasks.metrics import quality_line
from doppler_engine.tasks.score.config import ScoreConfig
from doppler_engine.tasks.score.metrics import CountedScore, TextFigures, counted
from doppler_engine.tasks.score.reference import Reference
from doppler_engine.tasks.score.texts import TextRecord, Texts
from doppler_engine.tasks.task import FinishedRun, InferenceTask, Loaded, RunContext


class ScoreTask(InferenceTask[ScoreConfig]):
    row = Score

    def __init__(self, config: Config[ScoreConfig], context: RunContext) -> None:
        super().__init__(config, context)
        task = self.config.task
        self._scorer = Scorer(self.model, decided(task.window), decided(task.stride), "task.window")
        self._source = self._records(task.shard)
        self.inputs = self._source.files
        self.sample_count, self.workload = 0, Workload()
        for item, _ in self._items(self._source):
            self.sample_count += 1
            for request in self._scorer.requests([item]):
                self.workload.add(request.prompt.token_ids)
        self._reference = Reference(self.model, task, context) if task.reference else None
        if self._reference:
            self._reference.refuse_other_tokens(item for item, _ in self._items(self._records(None)))

    def resolve(self, config: Config[ScoreConfig]) -> Config[ScoreConfig]:
        if (data := config.task.data) and data.source:
            config = pinned(config, "task.data", data, self.context.decisions)
            if config.task.prompts is not None:
                config = self.context.decisions.apply(config, "task.prompts", None, "task.data replaces the stock one")
        elif data:  # as a config from before there was such a section has it
            config = replace(config, task=replace(config.task, data=None))
        return super().resolve(config)

    def _records(self, shard: ShardConfig | None) -> RecordSource | Texts:
        task = self.config.task
        return (
            Texts(task, self.config.seed, shard)
            if task.prompts is None
            else RecordSource(task.prompts, SCORE_RECORD, shard)
        )

    def _items(self, source: RecordSource | Texts) -> Iterator[tuple[ScoreItem, dict[str, int] | None]]:
        """Each with the counts of its row, if it is of a data set."""
        for each in source:
            number, counts = (0, each.counts) if isinstance(each, TextRecord) else (each.number, None)
            with located(each.origin):
                items = list(self._scorer.items(each.record, number))
            yield from ((item, counts) for item in items)

    def options(self) -> CoreOptions:
        return super().options()._replace(keeps_logits=bool(self._reference))

    def load(self) -> Loaded:
        loaded = super().load()
        for path in self._reference.load(self.options(), self.workload) if self._reference else ():
            loaded.files.setdefault(path, "reference")
        return loaded

    def run(self, wanted: range, folder: Path | None) -> Iterator[Score]:
        behind, ahead = tee(islice(self._items(self._source), wanted.start, wanted.stop))
        items = (item for item, _ in ahead)
        if self._reference:
            scores = self._reference.compared(self._scorer, self.core, items)
        else:
            scores = self._scorer.scores(self.core, items)
        for score, (_, counts) in zip(scores, behind, strict=True):
            yield score if counts is None else counted(score, counts)

    @classmethod
    def row_class(cls, settings: ScoreConfig) -> type[Row]:
        return CountedScore if settings.data and settings.data.source else Score

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        figures = TextFigures()
        return super().quality(figures.seeing(rows)) | figures.metrics()

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        lines, notes = super().summary(run)
        task = run.config.task
        names = ["greedy_match"] * bool(task.context) + ["word_perplexity", "byte_perplexity", "bits_per_byte"]
        return lines + [quality_line(run.metrics, name) for name in names if task.data and name in run.metrics], notes
