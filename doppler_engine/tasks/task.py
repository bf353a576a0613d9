"""What a run asks of a task, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from doppler_engine.backends.interface import DeviceInfo
from doppler_engine.config.root import Config, TaskConfig, decided
from doppler_engine.engine.api import Input, as_record
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.core import EngineCore, load_core
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.records import PROMPT_RECORD, SCORE_RECORD
from doppler_engine.engine.request import Prompt, PromptOptions, Request, prepare_prompt
from doppler_engine.engine.results import Result, Row, Score
from doppler_engine.engine.scoring import Scorer
from doppler_engine.engine.sizing import Workload
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.devices import Decisions, resolve_device
from doppler_engine.loading.model_cache import MAIN, ModelCache
from doppler_engine.loading.resolve import resolve
from doppler_engine.tasks.metrics import HEADLINES, quality_lines, quality_metrics, speed_notes, work_metrics

T = TypeVar("T", bound=TaskConfig)


class FinishedRun(Protocol):
    """A run folder, as a task reads it."""

    path: Path
    receipt: dict[str, Any]

    @property
    def config(self) -> Config[Any]: ...

    @property
    def metrics(self) -> dict[str, Any]: ...

    def results(self) -> Iterator[Any]: ...

    def edited_files(self) -> list[str]: ...

    def refuse_other_inputs(self, files: Iterable[Path]) -> None: ...

    def changed_model_files(self, roles: dict[Path, str], models: ModelCache) -> list[str]: ...


@dataclass(frozen=True)
class RunContext:
    models: ModelCache
    decisions: Decisions
    open_run: Callable[[Path], FinishedRun]


class Loaded(NamedTuple):
    """What a task runs on, for the receipt."""

    device: DeviceInfo
    kernel_digests: dict[str, str]
    files: dict[Path, str]  # of its models, each with its role
    observer: Observer | None = None
    graphs: tuple[Graph, ...] = ()  # of the models that give its results


class Section(NamedTuple):
    """A task's own part of a run's report. Its Jinja template sees `content` and `run`."""

    title: str
    template: Path
    content: Any


class Task(ABC, Generic[T]):
    """Making one decides every `auto` and checks all of its input, before any weights load."""

    row: ClassVar[type[Row]]  # of results.jsonl
    headlines: ClassVar[tuple[str, ...]] = HEADLINES  # the metrics of a sweep's table; the first three that it has
    unit: ClassVar[str] = "samples"
    shows_text: ClassVar[bool] = False
    grading_keys: ClassVar[tuple[str, ...]] = ()  # those that `regraded` can change without the model

    sample_count: int  # the rows that it gives
    inputs: tuple[Path, ...] = ()  # the files that it reads, whose digests go in the receipt
    outputs: tuple[str, ...] = ()  # further files that it leaves in the run folder

    def __init__(self, config: Config[T], context: RunContext) -> None:
        self.context = context
        self.config = self.resolve(config)

    @classmethod
    def create(cls, config: Config[T], context: RunContext) -> "Task[T]":
        return cls(config, context)

    def resolve(self, config: Config[T]) -> Config[T]:
        return resolve_device(config, self.context.decisions, self.context.models.rank)

    def load(self) -> Loaded:
        """All that it loads belongs to the context's model cache, which frees it."""
        return Loaded(self.context.models.backend(MAIN, self.config)[0].device, {}, {})

    @abstractmethod
    def run(self, wanted: range, folder: Path | None) -> Iterator[str | Row]:
        """The `wanted` rows in order, each after any pieces of its text that are to be shown.

        The folder may hold what an attempt that broke off has left. A replay has none, and writes nothing.
        """

    def recall(self, kept: Iterable[Any]) -> None:
        """Sees the rows that a resumed run keeps, for a task whose later rows follow from them."""

    def documents(self, rows: Iterable[Any]) -> dict[str, str]:
        """The text of those `outputs` that follow from the rows, for the run to write."""
        return {}

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        """The metrics that come from the rows alone, so that a resumed or sharded run has the same."""
        return {}

    def metrics(self, rows: Iterable[Any]) -> dict[str, Any]:
        """All of them, once it has run."""
        return self.quality(rows)

    @classmethod
    def regraded(cls, run: FinishedRun, config: Config[T]) -> Iterator[Row]:
        """The rows of a finished run, as they would be with a config that differs in `grading_keys`."""
        raise NotImplementedError

    @classmethod
    def packages(cls, settings: T) -> dict[str, str]:
        """The versions of any further packages on which its results depend, for the receipt."""
        return {}

    @classmethod
    def row_class(cls, settings: T) -> type[Row]:
        return cls.row

    @classmethod
    def progress(cls, row: Any) -> tuple[str | None, str | None]:
        """After a row: a label for the progress bar, and a line for stderr."""
        return None, None

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        """What `doppler run` prints at the end: lines for stdout, and for stderr."""
        return quality_lines(run.metrics, cls.headlines), speed_notes(run.metrics)

    @classmethod
    def section(cls, run: FinishedRun) -> Section | None:
        return None


class InferenceTask(Task[T]):
    """A task that sends requests through the config's model."""

    core: EngineCore
    reuses_cache: ClassVar[bool] = True  # the prefix cache of the run before it, in a sweep
    workload: Workload | None = None  # what `auto` sizes are chosen for; without one, they grow with the requests

    def resolve(self, config: Config[T]) -> Config[T]:
        self.model = resolve(config, self.context.models, self.context.decisions)
        return self.model.config

    def options(self) -> CoreOptions:
        return CoreOptions.of(self.model)

    def expecting(self, prompts: Iterable[Prompt], samples: int) -> Iterator[Prompt]:
        """The prompts, each entered in the workload as it passes."""
        self.workload = workload = Workload()
        for prompt in prompts:
            workload.add(prompt.token_ids, decided(self.model.sampling.max_tokens), samples)
            yield prompt

    def load(self) -> Loaded:
        models, decisions = self.context.models, self.context.decisions
        self.core = core = load_core(
            self.model, models, self.options(), decisions, self.workload, reuses=self.reuses_cache
        )
        return Loaded(
            core.plans[0].device, core.kernel_digests, self.model.files(), core.observer, (core.placement.graphs[0],)
        )

    def generate(self, prompts: Iterable[Input], *, chat: bool) -> Iterator[Result]:
        """A sample for each prompt, by the config's `sampling` and `seed`. Prompts are read as the batch has room."""
        model, task = self.model, self.config.task
        options = PromptOptions(chat, getattr(task, "chat_date", None), getattr(task, "chat_variables", {}), None)
        ready = (prepare_prompt(model, options, as_record(each, PROMPT_RECORD), n) for n, each in enumerate(prompts))
        return self.core.results(Request(prompt, 0, model.sampling, self.config.seed) for prompt in ready)

    def score(self, records: Iterable[Input]) -> Iterator[Score]:
        scorer = Scorer(self.model, self.model.config.kv_cache.max_seq_len, None, "kv_cache.max_seq_len")
        items = (item for n, each in enumerate(records) for item in scorer.items(as_record(each, SCORE_RECORD), n))
        return scorer.scores(self.core, items)

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        return quality_metrics(row for row in rows if isinstance(row, Result | Score))

    def metrics(self, rows: Iterable[Any]) -> dict[str, Any]:
        return self.quality(rows) | work_metrics([self.core])


def task_class(config: Config[Any]) -> type[Task[Any]]:
    found: type[Task[Any]] = resolve_name(config.spec.task)
    return found
