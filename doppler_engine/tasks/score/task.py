"""Scoring each record, alone or beside a reference model."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from doppler_engine.config.root import Config
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.records import SCORE_RECORD, located
from doppler_engine.engine.results import Score
from doppler_engine.engine.scoring import ScoreItem, Scorer
from doppler_engine.tasks.data import RecordSource
from doppler_engine.tasks.score.config import ScoreConfig
from doppler_engine.tasks.score.reference import Reference
from doppler_engine.tasks.task import InferenceTask, Loaded, RunContext


class ScoreTask(InferenceTask[ScoreConfig]):
    row = Score

    def __init__(self, config: Config[ScoreConfig], context: RunContext) -> None:
        super().__init__(config, context)
        task = config.task
        self._scorer = Scorer(self.model, task.window, task.stride, "task.window")
        self._source = RecordSource(task.prompts, SCORE_RECORD, task.shard)
        self.inputs = self._source.files
        self.sample_count = sum(1 for _ in self._items(self._source))
        self._reference = Reference(self.model, task, context) if task.reference else None
        if self._reference:
            self._reference.refuse_other_tokens(self._items(RecordSource(task.prompts, SCORE_RECORD, None)))

    def _items(self, source: RecordSource) -> Iterator[ScoreItem]:
        for origin, number, record in source:
            with located(origin):
                items = list(self._scorer.items(record, number))
            yield from items

    def options(self) -> CoreOptions:
        return super().options()._replace(keeps_logits=bool(self._reference))

    def load(self) -> Loaded:
        loaded = super().load()
        for path in self._reference.load(self.options()) if self._reference else ():
            loaded.files.setdefault(path, "reference")
        return loaded

    def run(self, wanted: range, folder: Path | None) -> Iterator[Score]:
        items = islice(self._items(self._source), wanted.start, wanted.stop)
        if self._reference:
            return self._reference.compared(self._scorer, self.core, items)
        return self._scorer.scores(self.core, items)
