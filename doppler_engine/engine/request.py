"""What the engine runs, and from a prompt record to that."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from doppler_engine.artifacts.probe_tensors import group_of
from doppler_engine.backends.sampler import noise_key
from doppler_engine.config.sections import MeanByConfig, ProbeConfig, SamplingConfig
from doppler_engine.engine.records import Match, Record, expected_of
from doppler_engine.engine.tools import Tools, offered, tools_of
from doppler_engine.errors import InputError
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.edits import SequenceEdits
from doppler_engine.graph.selection import Extent
from doppler_engine.loading.intervention_sources import SampleKey
from doppler_engine.loading.interventions import Interventions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.text.patterns import Expected
from doppler_engine.text.tool_calls import ExpectedCalls, tool_formats

if TYPE_CHECKING:
    from doppler_engine.engine.structured import Constraint

log = logging.getLogger(__name__)


class PromptTooLongError(InputError):
    pass


@dataclass(frozen=True)
class Prompt:
    """Tokens, and their adapters and interventions. The other fields are a record's, and pass into its result."""

    id: str | int
    token_ids: list[int]
    adaptation: Adaptation | None
    text: str = ""
    stream: int = 0
    expected: Expected | ExpectedCalls | None = None
    metadata: Any = None
    tools: Tools | None = None
    interventions: Interventions | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence. With `sampling` it generates after its prompt; without, it scores the prompt's last tokens."""

    prompt: Prompt
    sample: int
    sampling: SamplingConfig | None = None
    seed: int = 0
    constraint: "Constraint | None" = None
    scored: int = 0
    window: int = 0  # which part of a long text it scores
    scored_top: int = 1  # how many of the likeliest tokens come with each scored one
    is_probed: bool = False  # even if the config has no probes
    probes: tuple[ProbeConfig, ...] = ()  # of a call from Python
    is_echo: bool = False  # it scores the prompt of another request, and counts positions as that one does

    @property
    def top_logprobs(self) -> int:
        return self.sampling.top_logprobs if self.sampling else self.scored_top

    @property
    def extent(self) -> Extent:
        """The last token that is scored is never computed."""
        length, scored = len(self.prompt.token_ids), 0 if self.is_echo else self.scored
        return Extent(length - bool(scored), length - scored)

    def edits(self) -> SequenceEdits | None:
        interventions = self.prompt.interventions
        return (
            interventions.edits(SampleKey(self.prompt.id, self.sample, self.window), self.extent)
            if interventions
            else None
        )


def refuse_unfit(model: ResolvedModel, requests: Iterable[Request]) -> None:
    """Finds, before anything runs, a record that a patch's source lacks, or that lacks the field of a probe's mean."""
    fields = [probe.save.mean_by for probe in model.config.probes if isinstance(probe.save, MeanByConfig)]
    for request in requests:
        has_patches = request.prompt.interventions and request.prompt.interventions.has_patches
        for field in fields:
            group_of(field, request.prompt.metadata)
        if not has_patches:
            return  # the requests are of one record
        request.edits()


@dataclass(frozen=True)
class PromptOptions:
    """The fields of a task's section that say how a record becomes a prompt."""

    chat: bool
    chat_date: str | None
    chat_variables: Mapping[str, object]
    match: Match | None

    def templates(self, record: Record) -> bool:
        """Whether the record goes through the chat template."""
        return "messages" in record or ("prompt" in record and self.chat)


def prepare_prompt(model: ResolvedModel, options: PromptOptions, record: Record, index: int, room: int = 1) -> Prompt:
    """For a checked record. `index` is its id if it has none, and `room` the tokens that must fit after it."""
    if offered(record) and not options.templates(record):
        raise InputError("`tools` go through the chat template; give `messages`, or a `prompt` with task.chat=true")
    tools = tools_of(model, record)
    text, token_ids = rendered_prompt(model, options, record)
    if not token_ids:
        raise InputError("the prompt has no tokens")
    model.refuse_foreign(token_ids)
    if len(token_ids) + room > (context := model.config.kv_cache.max_seq_len):
        raise PromptTooLongError(
            f"the prompt has {len(token_ids)} tokens, which leaves no room in kv_cache.max_seq_len={context}"
            + model.length_cure(len(token_ids) + room)
        )
    expected, adaptation = expected_of(options.match, record), model.adapters.choose(record.get("adapters"))
    stream = int(record.get("stream", 0))
    name, interventions = record.get("id", index), model.interventions.choose(record.get("interventions"))
    prompt = Prompt(name, token_ids, adaptation, text, stream, expected, record.get("metadata"), tools, interventions)
    refuse_unfit(model, (Request(prompt, sample) for sample in range(getattr(model.config.task, "samples", 1))))
    return prompt


def refuse_tools_with_form(record: Record, constraint: "Constraint | None") -> None:
    if constraint and offered(record):
        raise InputError("`tools` cannot go with a structured output, whose form leaves no room for a call")


def rendered_prompt(model: ResolvedModel, options: PromptOptions, record: Record) -> tuple[str, list[int]]:
    if "token_ids" in record:
        token_ids = [int(token) for token in record["token_ids"]]
        return model.tokenizer.decode(token_ids), token_ids
    if not options.templates(record):
        return record["prompt"], model.tokenizer.encode_prompt(record["prompt"])
    cure = "give `prompt` with task.chat=false" if "messages" in record else "set task.chat=false"
    chat = model.chat_encoder(options.chat_date, options.chat_variables, cure)
    messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    name = model.config.sampling.tool_format if model.config.sampling else None
    text = chat.prompt(messages, offered(record), tool_formats()[name] if name else None)
    return text, chat.encode(text)


def count_and_warn_of_repeats(prompts: Iterable[Prompt], sampling: SamplingConfig) -> int:
    """Prompts with the same tokens, stream, adapters and interventions get the same noise, and so the same samples."""

    def key(prompt: Prompt) -> int:
        low, high = noise_key(0, prompt.token_ids, prompt.stream, 0)
        adapters = prompt.adaptation.digest if prompt.adaptation else b""
        edits = prompt.interventions.digest(prompt.id) if prompt.interventions else b""
        return (high << 32 | low) ^ int.from_bytes(adapters[:8]) ^ int.from_bytes(edits[:8])

    keys = np.sort(np.fromiter(map(key, prompts), np.uint64))  # 8 bytes a prompt
    if (repeats := np.count_nonzero(keys[1:] == keys[:-1])) and sampling.temperature:
        log.warning(
            "%d of the prompts repeat an earlier one and will get the same samples; "
            "for different ones, use task.samples (`samples` in a call) or give each record its own `stream`",
            repeats,
        )
    return len(keys)
