"""A chat with a loaded model. Each turn renders the whole conversation, and the prefix cache spares its start."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.runtime.engine import Engine
from doppler_engine.runtime.prompts import prepare_prompt
from doppler_engine.runtime.records import PROMPT_RECORD
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.results import Result
from doppler_engine.runtime.setup import Setup


class ChatTurn(NamedTuple):
    messages: list[dict[str, str]]  # up to its question
    answer: str
    result: Result | None  # None if it was interrupted
    prompt_tokens: int
    cached_tokens: int
    tokens: int


class Conversation(Engine):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.system: str | None = None
        self.turns: list[ChatTurn] = []

    def _set_up(self, config: InferenceConfig, residence: Residence) -> Setup:
        setup = super()._set_up(config, residence)
        setup.template("choose a chat model")  # before the weights load
        return setup

    def ask(self, question: str, show: Callable[[str], None], is_interrupted: Callable[[], bool]) -> ChatTurn:
        """An answer stays as far as it got. A turn that was interrupted before any text is forgotten."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns:
            messages += [turn.messages[-1], {"role": "assistant", "content": turn.answer}]
        messages.append({"role": "user", "content": question})
        record = PROMPT_RECORD.checked({"messages": messages})
        prompt = prepare_prompt(self._model.setup, replace(self._task, match=None), record, len(self.turns))
        sample, batcher = self._completion(prompt, 0), self._model.batcher
        cached, shown = batcher.meter.cached_prompt_tokens, 0
        batcher.add(sample)
        try:
            while not sample.result and not is_interrupted():
                batcher.advance()
                if sample.failure:
                    batcher.give_up(sample)
                show("".join(sample.pieces[shown:]))
                shown = len(sample.pieces)
        finally:
            batcher.drop([sample])
        cached = batcher.meter.cached_prompt_tokens - cached
        turn = ChatTurn(
            messages, "".join(sample.pieces), sample.result, len(prompt.token_ids), cached, len(sample.tokens)
        )
        if turn.result or turn.answer:
            self.turns.append(turn)
        return turn

    def records(self) -> list[dict[str, Any]]:
        """For a prompts file, with which a run of the same config gives each answer again."""
        return [
            {"messages": turn.messages, "metadata": {"answer": turn.answer, "interrupted": not turn.result}}
            for turn in self.turns
        ]
