"""The training loop."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from doppler_engine.artifacts.adapters import peft
from doppler_engine.artifacts.adapters.sources import TRAINED_FOLDER, open_adapter
from doppler_engine.backends.training import TrainingCapacity
from doppler_engine.config.root import Config
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError, refuse
from doppler_engine.graph.gradients import differentiate
from doppler_engine.graph.lora import place_parameters
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.model_cache import MAIN
from doppler_engine.loading.resolve import resolve
from doppler_engine.tasks.data.files import matching_files
from doppler_engine.tasks.metrics import loading_metrics
from doppler_engine.tasks.task import FinishedRun, Loaded, RunContext, Section, Task
from doppler_engine.tasks.train import files
from doppler_engine.tasks.train.config import TrainConfig
from doppler_engine.tasks.train.examples import Example, ExampleReader, batch_of
from doppler_engine.tasks.train.schedule import Schedule, continued, in_batches, split, starting_values


@dataclass(frozen=True)
class TrainingStep(Row):
    """One step of task=train. Its `id` counts from 1."""

    epoch: int
    tokens: int
    learning_rate: float
    loss: float
    gradient_norm: float
    validation_loss: float | None
    adapter_sha256: str | None

    INEXACT = ("gradient_norm", "adapter_sha256")


class TrainTask(Task[TrainConfig]):
    row = TrainingStep
    headlines = ("validation_loss", "training_loss")
    unit = "steps"
    outputs = files.ADAPTER

    def __init__(self, config: Config[TrainConfig], context: RunContext) -> None:
        super().__init__(config, context)
        task, reader = self.config.task, ExampleReader(self._model, self.config.task)
        named = {"task.data": task.data, "task.validation": task.validation}
        self.inputs = sum((matching_files(key, [path]) for key, path in named.items() if isinstance(path, str)), ())
        records, held = reader.read("task.data", task.data), list[list[Example]]()
        if isinstance(task.validation, str):
            held = reader.read("task.validation", task.validation)
        elif task.validation:
            records, held = split(records, task.validation, config.seed)
        self._training, self._validation = (list(chain.from_iterable(part)) for part in (records, held))
        self.schedule = Schedule(self._training, task, config.seed)
        self.sample_count = self.schedule.steps
        self._computed_tokens, self._step_seconds = 0, 0.0

    def resolve(self, config: Config[TrainConfig]) -> Config[TrainConfig]:
        self._model = model = resolve(config, self.context.models, self.context.decisions)
        if block := model.spec.untrainable_block:
            problem = f"this {model.settings['model_type']} model cannot be trained, since it has a block of {block}"
            raise refuse("model.source", f"{problem}; only attention and dense FFNs can")
        resolved, decisions = model.config, self.context.decisions
        self._start = open_adapter(source) if (source := config.task.lora.source) else None
        if self._start and self._start.source != source:
            reason = "the commit that it names in the cache or on the hub"
            resolved = decisions.apply(resolved, "task.lora.source", self._start.source, reason)
        if config.task.max_seq_len <= model.spec.context:
            return resolved
        reason = f"the model's context is shorter than {config.task.max_seq_len}"
        return decisions.apply(resolved, "task.max_seq_len", model.spec.context, reason)

    def load(self) -> Loaded:
        task, lora = self.config.task, self.config.task.lora
        place_parameters(self._model.outline(), lora.target_modules, 1, 1.0)  # so that a typo costs no download
        decoder = self._model.graph(task.max_seq_len)
        self.parameters = place_parameters(decoder, lora.target_modules, lora.rank, lora.alpha / lora.rank)
        self._starting_values = starting_values(self.parameters, self.config.seed)
        if self._start:
            AdapterSet.of([(self._start, 1.0)]).check(decoder, self._model.config.model.source, AdapterSet({}))
            fresh = self.parameters.matrices(self._starting_values)
            self._starting_values = self.parameters.flattened(continued(self._start, decoder, lora, fresh))
        graph = differentiate(decoder, self.parameters)
        lengths = [sorted(each.computed for each in part) for part in (self._training, self._validation)]
        tokens = max(sum(part[-task.batch_size :]) for part in lengths)
        capacity = TrainingCapacity(
            min(task.batch_size, tokens), tokens, max(chain(*lengths)), min(tokens, task.loss_chunk)
        )
        started = time.perf_counter()
        backend, weights_reused = self.context.models.backend(MAIN, self.config)
        self.trainer = self.context.models.compiled(MAIN, None, [backend], lambda: backend.trainer(graph, capacity))
        self._loading = loading_metrics(time.perf_counter() - started, weights_reused, self.trainer.memory)
        start_files = dict.fromkeys(self._start.files if self._start else (), "adapter")
        return Loaded(self.trainer.device, self.trainer.kernel_digests, self._model.files() | start_files)

    def run(self, wanted: range, folder: Path | None) -> Iterator[TrainingStep]:
        if not wanted:
            return
        for step in range(self._restore(folder, wanted.start) + 1, wanted.stop + 1):
            figures = self._take_step(step)
            if step > wanted.start:  # otherwise its line was written after the last checkpoint
                yield self._row(step, *figures, folder)
            if folder and self.schedule.saves_checkpoint(step):
                slots = {slot: self.trainer.read(slot) for slot in files.SAVED}
                files.write_checkpoint(folder, files.TrainingCheckpoint(step, slots))

    def _row(self, step: int, loss: float, tokens: int, norm: float, folder: Path | None) -> TrainingStep:
        schedule = self.schedule
        validates = self._validation and schedule.validates(step)
        return TrainingStep(
            id=step,
            sample=0,
            epoch=schedule.epoch(step),
            tokens=tokens,
            learning_rate=schedule.learning_rate(step),
            loss=loss,
            gradient_norm=norm,
            validation_loss=self._mean_loss(self._validation, step, learns=False)[0] if validates else None,
            adapter_sha256=self._save_adapter(folder) if step == schedule.steps else None,
        )

    def _take_step(self, step: int) -> tuple[float, int, float]:
        started, examples = time.perf_counter(), self.schedule.examples(step)
        loss, tokens = self._mean_loss(examples, step, learns=True)
        norm = _finite(self.trainer.update(self.schedule.adam_step(step, tokens)), "gradient", step)
        self._computed_tokens += sum(example.computed for example in examples)
        self._step_seconds += time.perf_counter() - started
        return loss, tokens, norm

    def _mean_loss(self, examples: Sequence[Example], step: int, learns: bool) -> tuple[float, int]:
        batches = in_batches(examples, self.config.task.batch_size)
        losses = np.concatenate([self.trainer.losses(batch_of(batch), learns) for batch in batches])
        return _finite(math.fsum(losses.tolist()) / len(losses), "loss", step), len(losses)

    def _restore(self, folder: Path | None, finished: int) -> int:
        """Gives the number of steps that the trainer's state has behind it."""
        if saved := folder and files.resumable_checkpoint(folder, finished, self.parameters.count):
            for slot, values in saved.slots.items():
                self.trainer.write(slot, values)
            return saved.step
        self.trainer.write("parameters", self._starting_values)
        return 0

    def _save_adapter(self, folder: Path | None) -> str:
        lora, model, values = self.config.task.lora, self._model.config.model, self.trainer.read("parameters")
        _finite(float(np.abs(values).max()), "adapter", self.schedule.steps)
        matrices = self.parameters.matrices(values)
        contents = peft.folder_files(matrices, lora.rank, lora.alpha, model.source, model.revision)
        if folder:
            files.write_adapter(folder, contents)
        return hashlib.sha256(contents[peft.WEIGHTS]).hexdigest()

    def metrics(self, rows: Iterable[TrainingStep]) -> dict[str, Any]:
        last_epoch = self.schedule.epoch(self.schedule.steps)
        steps = [row for row in rows if row.epoch == last_epoch]
        loss = math.fsum(step.loss * step.tokens for step in steps) / sum(step.tokens for step in steps)
        return {
            "training_loss": loss,
            **({"validation_loss": steps[-1].validation_loss} if self._validation else {}),
            "trained_parameters": self.parameters.count,
            "training_tokens_per_second": self._computed_tokens / self._step_seconds if self._step_seconds else None,
            **self._loading,
        }

    @classmethod
    def progress(cls, row: TrainingStep) -> tuple[str | None, str | None]:
        label, validation = f"loss {row.loss:.4f}", row.validation_loss
        return label, None if validation is None else f"step {row.id}: {label}, validation loss {validation:.4f}"

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        losses = [f"{name} {run.metrics[name]:.4f}" for name in reversed(cls.headlines) if name in run.metrics]
        speed = run.metrics["training_tokens_per_second"]
        notes = [f"{run.metrics['samples']:,} steps; {speed:,.1f} tokens/s"] if speed else []
        return [*losses, f"adapter {run.path / TRAINED_FOLDER}"], notes

    @classmethod
    def section(cls, run: FinishedRun) -> Section:
        steps, names = list(run.results()), ("loss", "validation_loss", "gradient_norm", "learning_rate")
        curves = {name: [(row.id, y) for row in steps if (y := getattr(row, name)) is not None] for name in names}
        return Section("Training", Path(__file__).with_name("report.html"), curves)


def _finite(value: float, what: str, step: int) -> float:
    if not math.isfinite(value):
        raise RunError(
            f"training diverged: the {what} is not finite at step {step}; lower task.optimizer.learning_rate"
        )
    return value
