"""The public face of a loaded model."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.config.load import revalidate
from doppler_engine.config.paths import absolute
from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.sections import CompletionConfig
from doppler_engine.engine.completions import completion_maker
from doppler_engine.engine.hot_swap import HotSwapper
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.prompts import Prompt, prepare_prompt
from doppler_engine.engine.records import PROMPT_RECORD, Record, located
from doppler_engine.engine.results import Result, StructuredResult
from doppler_engine.engine.sample import Completion
from doppler_engine.errors import InputError, RunError, refuse
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup, prepare


def without_run_folder(config: Config) -> InferenceConfig:
    """The config, if it is one that can answer prompts as they come."""
    revalidate(config)
    if not isinstance(config, InferenceConfig) or not isinstance(config.task, CompletionConfig):
        raise refuse("task", f"{config.task.name} is only for a run; to answer prompts, choose task=generate")
    if config.diagnostics.probes or config.diagnostics.trace:
        raise refuse("diagnostics", "probes and traces are saved in a run folder; use run(), or diagnostics=none")
    return config


class Engine:
    """A model loaded as a config describes it. Use it from one thread, and close it to free its memory.

    A prompt is a text, or a record as in a .jsonl prompts file. `task.prompts`, `task.shard` and `output` are for runs.
    """

    def __init__(self, config: Config) -> None:
        with ExitStack() as resources:
            residence = resources.enter_context(closing(Residence()))
            setup = self._set_up(config := without_run_folder(config), residence)
            assert isinstance(setup.config.task, CompletionConfig)
            self._task = setup.config.task
            self._completion = completion_maker(setup)
            self._model = LoadedModel(setup, residence)
            self._swapper = HotSwapper(config.hot_swap) if config.hot_swap else None
            if config.hot_swap and config.hot_swap.manifest:
                self.hot_swap(config.hot_swap.manifest)
            self._resources = resources.pop_all()

    def _set_up(self, config: InferenceConfig, residence: Residence) -> Setup:
        if config.server:
            raise refuse("server", "is for `doppler serve`; remove it, or add the override '~server'")
        return prepare(config, residence)

    @property
    def config(self) -> InferenceConfig:
        """The config, with each `auto` of the model and device replaced by what was chosen."""
        return self._model.setup.config

    @property
    def adapters(self) -> list[str]:
        """The names of those that are loaded. All apply to a prompt, unless its record lists some in `adapters`."""
        return list(self._model.setup.adapters.named)

    def load_adapter(self, source: str | os.PathLike[str], scale: float, name: str | None = None) -> str:
        """Returns its name. It takes the place of an adapter of that name; running samples keep the old one."""
        if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
            raise InputError(f"an adapter's scale must be a finite number, not {scale!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise InputError(f"an adapter's name must be a text that is not empty, not {name!r}")
        adapter = open_adapter(absolute("source", os.fspath(source), Path.cwd()))
        name = adapter.name if name is None else name
        self._model.use_adapters(AdapterSet(self._model.setup.adapters.named | {name: (adapter, scale)}))
        return name

    def unload_adapter(self, name: str) -> None:
        loaded = self._model.setup.adapters
        loaded.refuse_unknown([name])
        self._model.use_adapters(AdapterSet({other: each for other, each in loaded.named.items() if other != name}))

    def hot_swap(self, manifest: str | os.PathLike[str]) -> list[str]:
        """Check a manifest at a path or URL, then put its adapters in place of the last one's. Returns their names."""
        if not self._swapper:
            raise refuse("hot_swap", "is missing; add hot_swap=signed, with your hot_swap.trusted_signers")
        bundle = self._swapper.fetch(absolute("manifest", os.fspath(manifest), Path.cwd()))
        return self._swapper.apply(bundle, self._model)

    def generate(self, prompts: Iterable[str | Record]) -> list[Result]:
        """`task.samples` results for each prompt, in order."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate() takes a list of prompts; put a single one in brackets")
        prepared = [self._prepare(prompt, index) for index, prompt in enumerate(prompts)]
        samples = (self._completion(prompt, index) for prompt in prepared for index in range(self._task.samples))
        return [event for event in self._model.batcher.run(samples) if isinstance(event, Result)]

    def stream(self, prompt: str | Record) -> Iterator[str]:
        """The text of the prompt's first sample, piece by piece. Dropping the iterator stops the generation.

        A structured output that turns out not to be valid ends in a RunError.
        """
        return self._pieces(self._completion(self._prepare(prompt, 0), 0))

    def _pieces(self, sample: Completion) -> Iterator[str]:
        yield from (event for event in self._model.batcher.run([sample]) if isinstance(event, str))
        if isinstance(sample.result, StructuredResult) and not sample.result.valid:
            raise RunError(f"the output is not valid: {sample.result.error}")

    def _prepare(self, prompt: str | Record, index: int) -> Prompt:
        with located(f"prompt {index}"):
            return prepare_prompt(self._model.setup, self._task, PROMPT_RECORD.checked(prompt), index)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
