"""`Engine`: a loaded model, for use from Python."""

import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.config.load import revalidated
from doppler_engine.config.paths import absolute
from doppler_engine.config.root import Config, InferenceConfig, shared_fields
from doppler_engine.config.sections import ProbeConfig
from doppler_engine.engine.capacity import CoreOptions, place
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.outputs import RequestOutput
from doppler_engine.engine.probes.probes import call_probes
from doppler_engine.engine.records import PROMPT_RECORD, SCORE_RECORD, Record, RecordKind, are_entries, located
from doppler_engine.engine.request import (
    PromptOptions,
    Request,
    count_and_warn_of_repeats,
    prepare_prompt,
    refuse_tools_with_form,
)
from doppler_engine.engine.results import Result, Score, StructuredResult, with_probes
from doppler_engine.engine.scoring import ScoreItem, Scorer
from doppler_engine.errors import InputError, RunError, did_you_mean, refuse
from doppler_engine.loading.adapters import AdapterSet, HotSwapper
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.loading.resolve import resolve, resolve_requests
from doppler_engine.textfile import as_path, is_unicode

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle
    from doppler_engine.engine.structured import Constraint

Input = str | Record | Sequence[int]
Entries = Sequence[Mapping[str, Any]]
_FORMS = ("schema", "regex", "choices")
_RUN_ONLY = ("name", "prompts", "shard")


class Engine:
    """A model loaded as a config describes it. Close it, or use `with`, to free its memory.

    Calls from several threads share batches. `task.prompts`, `task.shard` and `output` are for runs.
    """

    def __init__(self, config: Config[Any]) -> None:
        config = revalidated(config)
        if not (config.spec.serves or (config.kv_cache and not config.sampling)):
            raise refuse("task", f"{config.task.name} is only for a run; to answer prompts, choose task=generate")
        if config.probes or (config.diagnostics and config.diagnostics.trace):
            raise refuse(
                "diagnostics",
                "probes and traces are saved in a run folder; use run(), or diagnostics=none and a call's `probes`",
            )
        for key, effect in config.spec.needs_run.items():
            if getattr(config.task, key) is not None:
                raise refuse(f"task.{key}", f"{effect}; use run(), or set it to null")
        with ExitStack() as resources:
            self._models = resources.enter_context(closing(ModelCache()))
            model = resolve(config, self._models, decisions := Decisions())
            self._constraint = constraint_for(model)
            self._swapper = HotSwapper(config.hot_swap) if config.hot_swap else None
            options = self._prepare(model, decisions)
            core = EngineCore(model, place(model, self._models), options, decisions)
            self._core = resources.enter_context(closing(core))
            self._core.hold([model.adapters.choose(None)])
            self._models.pin()
            if config.hot_swap and config.hot_swap.manifest:
                self.hot_swap(config.hot_swap.manifest)
            self._resources = resources.pop_all()

    def _prepare(self, model: ResolvedModel, decisions: Decisions) -> CoreOptions:
        """The last checks before the weights load."""
        if model.config.server:
            raise refuse("server", "is for `doppler serve`; remove it, or add the override '~server'")
        return CoreOptions.of(model)

    @property
    def config(self) -> InferenceConfig[Any]:
        """The config, with each `auto` of the model and device replaced by what was chosen. Sizes stay `auto`."""
        return self._core.model.config

    def generate(self, prompts: Iterable[Input], *, probes: Entries | None = None, **settings: Any) -> list[Result]:
        """`samples` results for each prompt, in order. A prompt is a text, token ids, or a record as in a file.

        `settings` replace `seed`, `interventions`, or fields of `sampling` and `task`, for this call only.
        What `probes` catch is in each result's `probes`, as NumPy arrays.
        """
        requests = self._requests(_listed("generate", prompts), settings, self._probes(probes))
        with closing(self._core.finished(requests)) as outputs:
            return list(map(_result_of, outputs))

    def _probes(self, given: Entries | None) -> tuple[ProbeConfig, ...]:
        return () if given is None else call_probes(given, self._core.placement.graphs[0], self._core.model)

    def stream(self, prompt: Input, **settings: Any) -> Iterator[str]:
        """The text of the prompt's first sample, piece by piece. Dropping the iterator stops the generation.

        A structured output that turns out not to be valid ends in a RunError.
        """
        if "samples" in settings:
            raise InputError("stream() gives one sample; for more, use generate()")
        if "probes" in settings:
            raise InputError("stream() gives only text; for probes, use generate()")
        return self._pieces(next(self._requests([prompt], settings, ())))

    def _pieces(self, request: Request) -> Iterator[str]:
        for event in self._core.run([request]):
            if isinstance(event, str):
                yield event
            elif isinstance(event, RequestOutput) and isinstance(event.result, StructuredResult) and event.result.error:
                raise RunError(f"the output is not valid: {event.result.error}")

    def _requests(
        self, inputs: list[Input], settings: dict[str, Any], probes: tuple[ProbeConfig, ...]
    ) -> Iterator[Request]:
        interventions = settings.pop("interventions", None)
        model = _intervening(self._with_settings(settings), interventions)
        sampling, task = model.sampling, model.config.task
        options, prompts = shared_fields(PromptOptions, task), []
        # By name, as equal values can differ: `==` sees neither the order of a schema's properties nor 1 from True.
        of_form = {"stop_token_ids", *vars(task)} - {"samples", *vars(options)}
        constraint = constraint_for(model) if of_form & settings.keys() else self._constraint
        for index, given in enumerate(inputs):
            with located(f"prompt {index}"):
                refuse_tools_with_form(record := as_record(given, PROMPT_RECORD), constraint)
                prompts.append(prepare_prompt(model, options, record, index))
        count_and_warn_of_repeats(prompts, sampling)
        seed = model.config.seed
        return (
            Request(each, index, sampling, seed, constraint, probes=probes)
            for each in prompts
            for index in range(task.samples)
        )

    def _with_settings(self, settings: dict[str, Any]) -> ResolvedModel:
        model = self._core.model
        if not settings:
            return model
        keys = {"seed": "seed"} | {field.name: f"sampling.{field.name}" for field in fields(model.sampling)}
        keys |= {name: f"task.{name}" for name in vars(model.config.task) if name not in _RUN_ONLY}
        for name in (name for name in settings if name not in keys):
            advice = (
                "; it needs an Engine with task=structured"
                if name in _FORMS
                else did_you_mean(name, [*keys, "interventions", "probes"])
            )
            raise InputError(f"there is no setting {name!r} for one call{advice or '; there are: ' + ', '.join(keys)}")
        if any(settings.get(name) is not None for name in _FORMS):
            settings = dict.fromkeys(_FORMS) | settings  # the call's form takes the place of the config's
        config = revalidated(model.config, {keys[name]: value for name, value in settings.items()})
        decided: Any = resolve_requests(model, config, Decisions())
        return replace(model, config=decided)

    def score(
        self,
        records: Iterable[Input],
        *,
        window: int | None = None,
        stride: int | None = None,
        interventions: Entries | None = None,
        probes: Entries | None = None,
    ) -> list[Score]:
        """A Score for each text, continuation or choice, in order. A record is as for `task=score`.

        `window` and `stride` replace the task's. If it has none, a text must fit `kv_cache.max_seq_len`.
        `interventions` and `probes` are as in `generate`.
        """
        model, checked = _intervening(self._core.model, interventions), self._probes(probes)
        task, most = model.config.task, model.config.kv_cache.max_seq_len
        key = "window" if window is not None or hasattr(task, "window") else "kv_cache.max_seq_len"
        window = _integer("window", getattr(task, "window", most) if window is None else window, 2, most)
        name, stride = ("task.stride", getattr(task, "stride", None)) if stride is None else ("stride", stride)
        if stride is not None:
            stride = _integer(f"with a window of {window}, {name}", stride, 1, window - 1)
        scorer, items = Scorer(model, window, stride, key), list[ScoreItem]()
        for index, given in enumerate(_listed("score", records)):
            with located(f"record {index}"):
                items += scorer.items(as_record(given, SCORE_RECORD), index)
                if checked and len(items[-1].token_ids) > window:
                    raise InputError(f"with probes, a text must fit one window of {window} tokens")
        return list(scorer.scores(self._core, items, checked))

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """With `add_special_tokens`, as a prompt without a chat template is: after the start token, if there is one."""
        if not isinstance(text, str) or not is_unicode(text):
            raise InputError(f"tokenize() takes one text of valid Unicode, not {text!r:.60}")
        tokenizer = self._core.model.tokenizer
        return tokenizer.encode_prompt(text) if add_special_tokens else tokenizer.encode(text, add_special_tokens=False)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens are spelt out."""
        self._core.model.refuse_foreign(tokens := _token_ids(token_ids))
        return self._core.model.tokenizer.decode(tokens)

    @property
    def adapters(self) -> list[str]:
        """The names of those that are loaded. All apply to a prompt, unless its record lists some in `adapters`."""
        return list(self._core.model.adapters.named)

    def load_adapter(self, source: str | os.PathLike[str], scale: float, name: str | None = None) -> str:
        """Returns its name. It takes the place of an adapter of that name; running samples keep the old one."""
        if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
            raise InputError(f"an adapter's scale must be a finite number, not {scale!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise InputError(f"an adapter's name must be a text that is not empty, not {name!r}")
        adapter = open_adapter(absolute("source", as_path(source), Path.cwd()))
        name = adapter.name if name is None else name
        with self._core.lock:
            self._core.use_adapters(AdapterSet(self._core.model.adapters.named | {name: (adapter, scale)}))
        return name

    def unload_adapter(self, name: str) -> None:
        with self._core.lock:
            loaded = self._core.model.adapters
            loaded.refuse_unknown([str(name)])
            self._core.use_adapters(AdapterSet({other: each for other, each in loaded.named.items() if other != name}))

    def hot_swap(self, manifest: str | os.PathLike[str]) -> list[str]:
        """Check a manifest at a path or URL, then put its adapters in place of the last one's. Returns their names."""
        if not self._swapper:
            raise refuse("hot_swap", "is missing; add hot_swap=signed, with your hot_swap.trusted_signers")
        return self._apply(self._swapper.fetch(absolute("manifest", as_path(manifest), Path.cwd())))

    def _apply(self, bundle: "Bundle") -> list[str]:
        assert self._swapper
        with self._core.lock:
            return self._swapper.apply(bundle, self._core.model.adapters, self._core.use_adapters)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _result_of(output: RequestOutput[Any]) -> Result:
    result = output.result
    assert isinstance(result, Result)
    return with_probes(result, output.caught.file().tensors) if output.caught else result


def _intervening(model: ResolvedModel, given: Entries | None) -> ResolvedModel:
    return replace(model, interventions=model.interventions.for_call(given))


def parts_of(engine: Engine) -> tuple[EngineCore, ModelCache]:
    """The engine's core and model cache, for a run that borrows its weights."""
    if not isinstance(engine, Engine):
        raise InputError(f"`engine` must be an Engine, not {type(engine).__name__}")
    return engine._core, engine._models


def constraint_for(model: ResolvedModel) -> "Constraint | None":
    """The task's output format, checked and compiled, if it has one."""
    if not model.config.spec.constrains:
        return None
    from doppler_engine.engine.structured import OutputFormat, constraint_of  # others need not wait for llguidance

    return constraint_of(model, shared_fields(OutputFormat, model.config.task))


def as_record(given: object, kind: RecordKind) -> Record:
    """A checked record, from a text, a mapping or token ids in any sequence."""
    if isinstance(given, Mapping):
        if are_entries(own := given.get("interventions")):  # they may hold arrays, and are checked as they load
            return {**as_record({**given, "interventions": None}, kind), "interventions": own}
        given = {key: value if key == "metadata" else _plain(value) for key, value in given.items()}
    elif isinstance(given, Iterable) and not isinstance(given, str):
        given = {"token_ids": _token_ids(given)}
    return kind.checked(given)


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, tuples and ranges, as JSON has them."""
    if isinstance(value, list | tuple | range):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(method: str, inputs: Iterable[Input]) -> list[Input]:
    if hasattr(inputs, "columns"):  # a data frame would give their names
        raise InputError(f"{method}() takes a list, not a table; give one column, or `table.to_dict('records')`")
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 1) == 0:
        raise InputError(f"{method}() takes a list of prompts or records; put a single one in brackets")
    return list(inputs)


def _token_ids(given: Any) -> list[int]:
    try:
        tokens = list(given)
        if isinstance(given, str | bytes | bytearray | Mapping | set | frozenset) or bool in map(type, tokens):
            raise TypeError
        if min(tokens := list(map(operator.index, tokens)), default=0) < 0:
            raise TypeError
    except TypeError:
        raise InputError(f"token ids are a sequence of integers from 0 up, not {given!r:.60}") from None
    return tokens


def _integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)
