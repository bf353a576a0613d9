"""Structured output: a constraint, and the completion that draws each token under its mask."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from doppler_engine.arrays import Words
from doppler_engine.config.root import decided
from doppler_engine.config.sections import ReasoningConfig
from doppler_engine.config.tree import to_tree
from doppler_engine.engine.outputs import Completion
from doppler_engine.engine.request import Request
from doppler_engine.engine.results import FinishReason, Result, StructuredResult
from doppler_engine.errors import InputError, refuse
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.text.forms import ChoiceForm, Form, InvalidOutputError, RegexForm
from doppler_engine.text.grammar import Grammar, Matcher, Vocabulary, vocabulary_of
from doppler_engine.text.json_form import JsonForm
from doppler_engine.text.stream import StopFilter
from doppler_engine.textfile import read_json_object


class Reasoning:
    """The free text before an answer. It ends at the rule's `end`, which is forced after `max_tokens`."""

    def __init__(self, rule: ReasoningConfig, end_token_ids: list[int], vocabulary: Vocabulary) -> None:
        self._rule, self._end_token_ids = rule, end_token_ids
        self._vocabulary = vocabulary
        self._filter = StopFilter([rule.end])
        self._pieces: list[str] = []

    def push(self, piece: str) -> None:
        """Takes the text of one token."""
        self._pieces.append(self._filter.push(piece))

    @property
    def _forced(self) -> int:
        """How many of the end's tokens have been forced; negative while the model is free."""
        return -1 if self._rule.max_tokens is None else len(self._pieces) - self._rule.max_tokens

    @property
    def is_over(self) -> bool:
        return self._filter.stopped or self._forced == len(self._end_token_ids)

    def mask(self) -> Words:
        if self._forced < 0:
            return self._vocabulary.all_but_stops  # the answer is still to come
        return self._vocabulary.mask_of([self._end_token_ids[self._forced]])

    def finish(self) -> tuple[str, Literal["stop", "length"]]:
        """Its text, and whether the model ended it or a limit did."""
        is_its_own_end = self._filter.stopped and self._forced <= 0
        return "".join(self._pieces) + self._filter.flush(), "stop" if is_its_own_end else "length"


@dataclass(frozen=True)
class Constraint:
    """A compiled output format. Any number of requests can share one, and those of a batch need not."""

    grammar: Grammar
    max_chars: int
    new_reasoning: Callable[[], Reasoning] | None  # for each output that is to reason first

    def completion(self, model: ResolvedModel, request: Request) -> Completion:
        return ConstrainedCompletion(model, request, self)


@dataclass(frozen=True)
class OutputFormat:
    """The fields of a task's section that say what form an output must have. One of the first three is given."""

    schema: Mapping[str, object] | str | None
    regex: str | None
    choices: tuple[str, ...] | None
    max_whitespace: int
    max_output_chars: int | Literal["auto"]
    reasoning: ReasoningConfig | None

    def form(self) -> Form:
        """The schema, regular expression or choices as a checked Form. This needs no model."""
        with self.named_in_errors():
            if self.regex is not None:
                return RegexForm(self.regex, self.max_whitespace)
            if self.choices is not None:
                return ChoiceForm(self.choices, self.max_whitespace)
            schema = read_json_object(Path(self.schema)) if isinstance(self.schema, str) else to_tree(self.schema)
            return JsonForm(schema, self.max_whitespace)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            key = next(key for key in ("schema", "regex", "choices") if getattr(self, key) is not None)
            raise refuse(f"task.{key}", str(error)) from error


def constraint_of(model: ResolvedModel, output: OutputFormat) -> Constraint:
    form, stop_tokens, new_reasoning = output.form(), decided(model.sampling.stop_token_ids), None
    vocabulary = vocabulary_of(model.tokenizer, model.spec.vocabulary, stop_tokens)
    with output.named_in_errors():
        grammar = Grammar(form, vocabulary)
    if reasoning := output.reasoning:
        token_ids = model.tokenizer.encode(reasoning.end, add_special_tokens=False)
        if not token_ids or max(token_ids) >= model.spec.vocabulary:
            raise refuse("task.reasoning.end", "cannot be written with this model's tokens")
        if stops := set(token_ids) & set(stop_tokens):
            raise refuse("task.reasoning.end", f"holds the stop token {min(stops)}, after which no answer could follow")
        new_reasoning = partial(Reasoning, reasoning, token_ids, vocabulary)
    return Constraint(grammar, decided(output.max_output_chars), new_reasoning)


class ConstrainedCompletion(Completion):
    """Its text is the answer alone, and it ends in `stop` only if that is valid."""

    def __init__(self, model: ResolvedModel, request: Request, constraint: Constraint) -> None:
        super().__init__(model, request)
        assert request.sampling
        self._constraint = constraint
        self._matcher = Matcher(constraint.grammar)
        self._reasoning = constraint.new_reasoning() if constraint.new_reasoning else None
        self._chars_left = constraint.max_chars
        self._token_limit = (
            f"sampling.max_tokens={request.sampling.max_tokens}"
            if self.sequence.max_draws == request.sampling.max_tokens
            else f"kv_cache.max_seq_len={model.config.kv_cache.max_seq_len}"
        )
        self._error: str | None = None
        self.sequence.mask = (self._reasoning or self._matcher).mask()
        self.sequence.foresee = self._foresee

    def _foresee(self, tokens: list[int]) -> list[Words]:
        if self._reasoning and not self._reasoning.is_over:
            return [self._reasoning.mask()] * len(tokens)  # a guess, which fails only where the reasoning ends
        assert self.sequence.mask is not None
        return self._matcher.masks_along(tokens, self.sequence.mask)

    def _take(self, token: int, piece: str) -> FinishReason | None:
        if self._reasoning and not self._reasoning.is_over:
            self._reasoning.push(piece)
            self.sequence.mask = (self._matcher if self._reasoning.is_over else self._reasoning).mask()
            return None
        self._release(piece[: self._chars_left])
        self._chars_left -= len(piece)
        if self._chars_left < 0:
            self._error = f"cut off by task.max_output_chars={self._constraint.max_chars}"
            return "length"
        self._matcher.push(token)
        if self._matcher.is_finished:
            return "stop"  # only a stop token could follow, so no step is spent on drawing it
        try:
            self.sequence.mask = self._matcher.mask()
        except InvalidOutputError as error:
            self._error = str(error)
            return "invalid"
        return None

    def _result(self, reason: FinishReason) -> Result:
        output: Any = None
        if reason == "stop":
            try:
                output = self._constraint.grammar.form.value_of("".join(self.pieces))
            except InvalidOutputError as error:
                reason, self._error = "invalid", str(error)
        plain, valid = super()._result(reason), reason == "stop"
        reasoning, reasoning_reason = self._reasoning.finish() if self._reasoning else (None, None)
        return StructuredResult(
            **vars(
                replace(
                    plain,
                    correct=plain.correct and valid,
                    reasoning=reasoning,
                    reasoning_finish_reason=reasoning_reason,
                )
            ),
            output=output,
            valid=valid,
            error=None if valid else self._error or f"cut off by {self._token_limit}",
        )
