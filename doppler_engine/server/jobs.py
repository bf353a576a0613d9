"""What a client asks for, and the ways in which that is turned down."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.step import Draws
from doppler_engine.config.load import bundled_choice
from doppler_engine.config.sections import PagedCacheConfig
from doppler_engine.engine.machine import Machine
from doppler_engine.engine.prompts import Prompt
from doppler_engine.engine.records import Record
from doppler_engine.engine.results import Result
from doppler_engine.engine.sample import Completion, Sample, Token
from doppler_engine.engine.sequence import Sequence
from doppler_engine.errors import InputError, RunError
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup


@dataclass(frozen=True)
class ClientRequest:
    """Its values are of the right types and ranges. What is None, or not in `sampling`, comes from the config."""

    model: str | None
    records: list[Record]  # a `prompt` gets no chat template
    samples: int | None
    seed: int | None  # but for this: None draws a fresh one
    sampling: Mapping[str, Any]  # as in a config, except that `max_tokens` may be 0
    form: dict[str, Any] | Literal["text"] | None  # a JSON Schema, or free text
    scores_prompts: bool
    streams: bool


class RequestError(InputError):
    """`part` names the field of the Request, or of its `sampling`, that is at fault."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(problem)
        self.part = part


class UnknownModelError(RequestError):
    pass


class TooLongError(RequestError):
    pass


class StoppedError(RunError):
    """The request was sound, but the service ended first."""


class ScoredPrompt(Sample[list[Token]]):
    """Of all its tokens but the first, so it needs two."""

    def __init__(self, prompt: Prompt, top: int) -> None:
        tokens = prompt.token_ids
        super().__init__(Sequence(tokens[:-1], None, 0, tokens[1:], prompt.adaptation), {"id": prompt.id})
        self._top = top
        self._tokens: list[Token] = []

    def __str__(self) -> str:
        return f"prompt {self.names['id']!r}, at token {len(self._tokens) + 1}"

    def accept(self, draws: Draws, row: int) -> None:
        self._tokens.append(Token.of(draws, row, "", self._top))
        if len(self._tokens) == len(self.sequence.targets):
            self.result = self._tokens


@dataclass(frozen=True)
class _ScoringSetup(Setup):
    @cached_property
    def capacity(self) -> Capacity:
        generating = super().capacity
        return replace(generating, scoring=True, top_logprobs=max(1, generating.top_logprobs))


def scoring_machine(setup: Setup, residence: Residence) -> Machine:
    """Over the weights that are loaded, with the smallest cache that holds any prompt. The caller closes it."""
    config, cache = setup.config, setup.config.kv_cache
    if cache.name == "contiguous":  # which has room for a whole batch of the longest prompts; pages give the same bits
        cache = replace(
            bundled_choice("kv_cache", "paged", PagedCacheConfig), max_seq_len=cache.max_seq_len, dtype=cache.dtype
        )
    assert cache.name != "contiguous"
    # Every token is computed for its logits, so a prefix cache could spare none.
    cache = replace(cache, num_pages=ceil_div(cache.max_seq_len, cache.page_size), prefix_cache=False)
    own = replace(setup, config=replace(config, kv_cache=cache, speculative=None), draft=None)
    scoring = _ScoringSetup(**vars(own))
    return Machine(scoring, [(residence.backend(config, setup.checkpoint)[0], scoring.graph())])


class Update(NamedTuple):
    """Of one choice. Its updates add up to the whole of it."""

    choice: int
    prompt: Prompt | None  # in the first
    prompt_scores: list[Token]  # in the first, if asked for: of all tokens but the prompt's first
    text: str
    tokens: list[Token]
    is_last: bool
    result: Result | None  # in the last, if any token was asked for
    stop_token: Token | None  # in the last, if one ended it


@dataclass
class Choice:
    prompt: Prompt
    scored: ScoredPrompt | None  # shared by the choices of one prompt
    completion: Completion | None
    has_begun: bool = False
    has_ended: bool = False
    pieces_told: int = 0
    tokens_told: int = 0

    def news(self, index: int, streams: bool) -> Update | None:
        if self.has_ended or (self.scored and not self.scored.result):
            return None
        sample = self.completion
        is_last = not sample or bool(sample.result)
        if not is_last and not (streams and sample and len(sample.tokens) > self.tokens_told):
            return None
        pieces, tokens = (sample.pieces[self.pieces_told :], sample.tokens[self.tokens_told :]) if sample else ([], [])
        update = Update(
            choice=index,
            prompt=None if self.has_begun else self.prompt,
            prompt_scores=self.scored.result or [] if self.scored and not self.has_begun else [],
            text="".join(pieces),
            tokens=tokens,
            is_last=is_last,
            result=sample.result if sample else None,
            stop_token=sample.stop_token if sample else None,
        )
        self.has_begun, self.has_ended = True, is_last
        self.pieces_told += len(pieces)
        self.tokens_told += len(tokens)
        return update


@dataclass(frozen=True, eq=False)
class ServerJob:
    """Once it has started, only the engine's thread may look at its samples."""

    model: str
    seed: int
    fingerprint: str
    prompt_tokens: int
    streams: bool
    scored: list[ScoredPrompt]
    choices: list[Choice]

    @property
    def completions(self) -> list[Completion]:
        return [choice.completion for choice in self.choices if choice.completion]

    @property
    def has_ended(self) -> bool:
        return all(choice.has_ended for choice in self.choices)

    def news(self) -> list[Update]:
        """Unless it streams, a choice has just one update."""
        return [update for index, choice in enumerate(self.choices) if (update := choice.news(index, self.streams))]
