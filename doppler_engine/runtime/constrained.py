"""A completion that draws each token under a mask."""

from dataclasses import replace
from typing import Any

from doppler_engine.arrays import Words
from doppler_engine.runtime.constraint import Constraint
from doppler_engine.runtime.prompts import Prompt
from doppler_engine.runtime.reasoning import Reasoning
from doppler_engine.runtime.results import FinishReason, Result, StructuredResult
from doppler_engine.runtime.sample import Completion
from doppler_engine.runtime.setup import Setup
from doppler_engine.text.forms import InvalidOutputError
from doppler_engine.text.grammar import Matcher


class ConstrainedCompletion(Completion):
    """Its text is the answer alone, and it ends in `stop` only if that is valid."""

    def __init__(self, setup: Setup, prompt: Prompt, index: int, constraint: Constraint) -> None:
        super().__init__(setup, prompt, index)
        self._constraint = constraint
        self._matcher = Matcher(constraint.grammar)
        self._reasoning = constraint.reasoning and Reasoning(constraint.reasoning, constraint.grammar.vocabulary)
        self._chars_left = constraint.max_chars
        self._token_limit = (
            f"sampling.max_tokens={setup.sampling.max_tokens}"
            if self.sequence.max_draws == setup.sampling.max_tokens
            else f"kv_cache.max_seq_len={setup.config.kv_cache.max_seq_len}"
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
            **vars(replace(plain, correct=plain.correct and valid)),
            output=output,
            valid=valid,
            error=None if valid else self._error or f"cut off by {self._token_limit}",
            reasoning=reasoning,
            reasoning_finish_reason=reasoning_reason,
        )
