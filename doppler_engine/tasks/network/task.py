"""Sending each record through a network."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.config.root import Config
from doppler_engine.engine.records import located
from doppler_engine.engine.results import Result, Row
from doppler_engine.errors import InputError, RunError
from doppler_engine.tasks.metrics import quality_metrics
from doppler_engine.tasks.network import report
from doppler_engine.tasks.network.calls import GenerateCall, ScoreCall, work_for
from doppler_engine.tasks.network.config import NetworkConfig
from doppler_engine.tasks.network.dispatcher import Dispatcher
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.questions import Question, Questions
from doppler_engine.tasks.network.runtime import ExpertRuntime, described_responders, tokens_to_embed
from doppler_engine.tasks.network.walk import Walk, Wiring
from doppler_engine.tasks.task import Loaded, RunContext, T, Task

# Stands for a parent's output in the check of a later node's prompt, which can only be longer.
_SOME_OUTPUT = "."


class ExpertsTask(Task[T]):
    """What the tasks share that send records through networks."""

    generating: Collection[str]  # the responders that may come to generate
    scoring: Collection[str]

    def resolve(self, config: Config[Any]) -> Config[Any]:
        self.questions = Questions(config.task)
        self.inputs = self.questions.files
        self.experts = ExpertSet(config, self.context)
        described_responders(self.experts)
        return self.experts.config

    def check(self, question: Question, roots: Collection[str]) -> None:
        """Checks each expert's prompt for this record, as far as it is known before anything is generated."""
        experts = self.experts
        for name in experts.responders:
            given = question.prompt if name in roots else _SOME_OUTPUT
            with located(f"{question.origin}: expert {name}"):
                if name in self.generating:
                    work_for(experts, GenerateCall(question, name, given, 0.0, 0, 0))
                for choice in range(len(question.continuations)) if name in self.scoring else ():
                    work_for(experts, ScoreCall(question, name, given, choice))
        if experts.task.router and experts.task.router.vectors == "hidden":
            with located(question.origin):
                tokens_to_embed(experts.models[0], question.prompt)

    def load(self) -> Loaded:
        self.runtime = runtime = ExpertRuntime(self.experts, self.context.models, self.generating, self.scoring)
        cores = list(runtime.cores.values())
        graphs = tuple(core.placement.graphs[0] for core in cores)
        return Loaded(cores[0].plans[0].device, runtime.kernel_digests, self.experts.files(), graphs=graphs)


class NetworkTask(ExpertsTask[NetworkConfig]):
    shows_text = True
    section = staticmethod(report.section)

    def __init__(self, config: Config[NetworkConfig], context: RunContext) -> None:
        super().__init__(config, context)
        self._wiring = wiring = Wiring(config.task.network, self.experts)
        self.generating, self.scoring = wiring.experts_of(wiring.writers), wiring.experts_of(wiring.scorers)
        for question in self.questions:
            self.check(question, {node.expert for node in wiring.levels[0]})
        self.sample_count = sum(len(lines) for _, _, lines in self._samples())

    def _samples(self) -> Iterator[tuple[Question, int, range]]:
        """Each record's samples, with the numbers of their rows: one, or one for each continuation."""
        lines = range(0)
        for question in self.questions:
            for sample in range(self.config.task.samples):
                count = len(question.continuations) if self.config.task.mode == "score" else 1
                yield question, sample, (lines := range(lines.stop, lines.stop + count))

    def run(self, wanted: range, folder: Path | None) -> Iterator[str | Row]:
        first = next((lines.start for _, _, lines in self._samples() if wanted.start in lines), wanted.start)
        walks = (
            Walk(self._wiring, question, sample)
            for question, sample, lines in self._samples()
            if first <= lines.start < wanted.stop
        )
        for line in islice(self._lines(walks), wanted.start - first, wanted.stop - first):
            if isinstance(line, Result):
                yield line.text
            yield line

    def _lines(self, walks: Iterable[Walk]) -> Iterator[Row]:
        for lines in Dispatcher(self.experts, self.runtime, remembered=0).run(walks):
            if isinstance(lines, InputError):
                raise RunError(str(lines))
            yield from lines

    @classmethod
    def quality(cls, rows: Iterable[Row]) -> dict[str, Any]:
        return quality_metrics(rows)

    def metrics(self, rows: Iterable[Row]) -> dict[str, Any]:
        return self.quality(rows) | self.runtime.metrics()

    @classmethod
    def row_class(cls, settings: NetworkConfig) -> type[Row]:
        return report.NetworkScore if settings.mode == "score" else report.NetworkResult
