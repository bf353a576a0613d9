"""task=score"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import Any

from doppler_engine.config.sections import ScoreConfig
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.records import Record, located
from doppler_engine.engine.results import Score
from doppler_engine.engine.sample import Window, WindowScore
from doppler_engine.errors import InputError
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.data import RecordSource
from doppler_engine.tasks.inference import InferenceTask
from doppler_engine.tasks.score.divergence import Divergence, compared
from doppler_engine.text.stream import Detokenizer
from doppler_engine.text.tokenizer import Tokenizer, shared_length


@dataclass(frozen=True)
class Item:
    """What becomes one line of the results."""

    id: str | int
    choice: int
    text: str
    token_ids: list[int]
    first_scored: int
    is_answer: bool | None
    metadata: Any


class ScoreTexts(InferenceTask):
    reference: LoadedModel  # with task.reference, set once that is loaded

    def __init__(self, setup: Setup, settings: ScoreConfig) -> None:
        super().__init__(setup)
        self._settings = settings
        self._start_tokens = setup.tokenizer.start_tokens()
        self._source = RecordSource(settings)
        self.input_files = self._source.files
        self.sample_count = sum(1 for _ in self.items())

    def run(self, wanted: range, folder: Path | None) -> Iterator[Score]:
        items, ahead = tee(islice(self.items(), wanted.start, wanted.stop))
        scores = self._window_scores(ahead)
        for item in items:
            yield score_of(self.setup.tokenizer, item, list(islice(scores, len(self._window_ends(item)))))

    def _window_scores(self, items: Iterable[Item]) -> Iterator[tuple[WindowScore, list[Divergence]]]:
        def windows(of: Iterable[Item], model: LoadedModel) -> Iterator[Window]:
            return (window for item in of for window in self._windows(item, model.setup.adapters.choose(None)))

        if not self._settings.reference:
            events = self.model.batcher.run(windows(items, self.model))
            return ((event, []) for event in events if isinstance(event, WindowScore))
        own, theirs = map(windows, tee(items), (self.model, self.reference))
        return compared(self.model, own, self.reference, theirs)

    def items(self) -> Iterator[Item]:
        for origin, number, record in self._source:
            with located(origin):
                items = list(self._items_of(record, number))
            yield from items

    def _items_of(self, record: Record, number: int) -> Iterator[Item]:
        answer = answer_of(record)
        for choice, (text, token_ids, first_scored) in enumerate(self._tokenised(record)):
            if first_scored >= len(token_ids):
                raise InputError(f"{text!r} leaves no token to score: a sequence's first token has no probability")
            self.setup.refuse_foreign(token_ids)
            is_answer = None if answer is None else choice == answer
            yield Item(
                record.get("id", number), choice, text, token_ids, first_scored, is_answer, record.get("metadata")
            )

    def _tokenised(self, record: Record) -> list[tuple[str, list[int], int]]:
        tokenizer = self.setup.tokenizer
        if "token_ids" in record:
            token_ids = [int(token) for token in record["token_ids"]]
            return [(tokenizer.decode(token_ids), token_ids, 1)]
        if "text" in record:
            return [(record["text"], self._encode(record["text"]), max(1, len(self._start_tokens)))]
        continuations = record.get("choices") or [record["continuation"]]
        return [(text, *self._continued(record["context"], text)) for text in continuations]

    def _encode(self, text: str) -> list[int]:
        return self._start_tokens + self.setup.tokenizer.encode(text, add_special_tokens=False)

    def _continued(self, context: str, continuation: str) -> tuple[list[int], int]:
        joined, shared = continued(self._encode, context, continuation)
        if len(joined) > self._settings.window:
            raise InputError(
                f"context and continuation have {len(joined)} tokens, more than task.window={self._settings.window}"
            )
        return joined, shared

    def _window_ends(self, item: Item) -> list[int]:
        return [*range(self._settings.window, len(item.token_ids), self._settings.stride), len(item.token_ids)]

    def _windows(self, item: Item, adaptation: Adaptation | None) -> Iterator[Window]:
        """Each is as long as it may be, and begins with the start token if the text does."""
        tokens, scored = item.token_ids, item.first_scored
        start = self._start_tokens[:1] if tokens[:1] == self._start_tokens[:1] else []
        for number, end in enumerate(self._window_ends(item)):
            first = max(len(start), end - self._settings.window + len(start))
            names = {"id": item.id, "sample": item.choice, "window": number}
            yield Window(names, start + tokens[first:end], end - scored, adaptation)
            scored = end


def answer_of(record: Record) -> int | None:
    answer: int | None = record.get("answer")
    if answer is not None and answer >= len(record["choices"]):
        raise InputError(f"answer {answer} is not among the {len(record['choices'])} choices, which count from 0")
    return answer


def continued(encode: Callable[[str], list[int]], context: str, continuation: str) -> tuple[list[int], int]:
    """Tokenised together, as the model would meet them. A token that spans the join is the first to be scored."""
    alone, joined = encode(context.rstrip(" ")), encode(context + continuation)
    shared = shared_length(alone, joined)
    if not shared:
        raise InputError("the continuation needs a token of context, as this tokenizer has no start token")
    return joined, shared


def score_of(tokenizer: Tokenizer, item: Item, windows: list[tuple[WindowScore, list[Divergence]]]) -> Score:
    logprobs = [logprob for window, _ in windows for logprob in window.logprobs]
    divergences = [divergence for _, found in windows for divergence in found]
    unscored = [None] * item.first_scored
    detokenizer = Detokenizer(tokenizer, ())
    return Score(
        id=item.id,
        sample=item.choice,
        text=item.text,
        token_ids=item.token_ids,
        token_texts=[detokenizer.push(token) for token in item.token_ids],
        logprobs=[*unscored, *logprobs],
        logprob=math.fsum(logprobs),
        is_greedy=all(window.is_greedy for window, _ in windows),
        kl_divergences=[*unscored, *(each.kl for each in divergences)] if divergences else None,
        top1_agreements=[*unscored, *(each.top1_agrees for each in divergences)] if divergences else None,
        is_answer=item.is_answer,
        metadata=item.metadata,
    )
