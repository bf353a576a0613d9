"""task=network"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.config.root import InferenceConfig
from doppler_engine.engine.records import located
from doppler_engine.engine.results import Result, Row
from doppler_engine.errors import InputError, RunError
from doppler_engine.loading.model_cache import Residence
from doppler_engine.tasks.metrics import quality_metrics
from doppler_engine.tasks.network.config import EvolveConfig, NetworkConfig
from doppler_engine.tasks.network.dispatcher import Dispatcher
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.questions import Question, Questions
from doppler_engine.tasks.network.requests import GenerateCall, ScoreCall
from doppler_engine.tasks.network.routing import described_voices, tokens_to_embed
from doppler_engine.tasks.network.runtime import ExpertRuntime
from doppler_engine.tasks.network.samples import work_for
from doppler_engine.tasks.network.walk import Walk, Wiring
from doppler_engine.tasks.task import Loaded, Task

# Stands for a parent's output in the check of a later node's prompt, which can only be longer.
_SOME_OUTPUT = "."


class WithExperts(Task):
    """What the tasks share that send records through networks."""

    rig: ExpertRuntime
    generating: Collection[str]  # the voices that may come to generate
    scoring: Collection[str]

    def __init__(self, config: InferenceConfig, settings: NetworkConfig | EvolveConfig, residence: Residence) -> None:
        self.questions = Questions(settings)
        self.roster = ExpertSet(config, settings, residence)
        self.config, self.decisions = self.roster.config, self.roster.decisions
        described_voices(self.roster)

    def check(self, question: Question, roots: Collection[str]) -> None:
        """All that is known of its prompts before anything has been generated."""
        roster = self.roster
        for name in roster.voices:
            given = question.prompt if name in roots else _SOME_OUTPUT
            with located(f"{question.origin}: expert {name}"):
                if name in self.generating:
                    work_for(roster, GenerateCall(question, name, given, 0.0, 0, 0))
                for choice in range(len(question.continuations)) if name in self.scoring else ():
                    work_for(roster, ScoreCall(question, name, given, choice))
        if roster.task.router and roster.task.router.vectors == "hidden":
            with located(question.origin):
                tokens_to_embed(roster.models[0], question.prompt)

    def load(self, residence: Residence) -> Loaded:
        self.rig = rig = ExpertRuntime(self.roster, self.generating, self.scoring)
        files = self.roster.files() | dict.fromkeys(self.questions.files, "input")
        return Loaded(rig.device, rig.kernel_digests, files, None)


class RunNetwork(WithExperts):
    def __init__(self, config: InferenceConfig, settings: NetworkConfig, residence: Residence) -> None:
        super().__init__(config, settings, residence)
        self._settings = settings
        self._wiring = wiring = Wiring(settings.network, self.roster)
        self.generating, self.scoring = wiring.experts_of(wiring.writers), wiring.experts_of(wiring.scorers)
        for question in self.questions:
            self.check(question, {node.expert for node in wiring.levels[0]})
        self.sample_count = sum(len(lines) for _, _, lines in self._samples())

    def _samples(self) -> Iterator[tuple[Question, int, range]]:
        """Each with the numbers of its lines: one, or one for each continuation."""
        lines = range(0)
        for question in self.questions:
            for sample in range(self._settings.samples):
                count = len(question.continuations) if self._settings.mode == "score" else 1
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
        for lines in Dispatcher(self.roster, self.rig, remembered=0).run(walks):
            if isinstance(lines, InputError):
                raise RunError(str(lines))
            yield from lines

    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        return quality_metrics(results) | self.rig.figures()
