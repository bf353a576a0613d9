"""What the batcher works on: a sequence, and what becomes of the tokens that it draws or scores."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from doppler_engine.backends.sampler import Sampler, noise_key
from doppler_engine.backends.step import Draws
from doppler_engine.config.sections import decided
from doppler_engine.engine.prompts import Prompt
from doppler_engine.engine.results import FinishReason, Result, TopLogprob
from doppler_engine.engine.sequence import Sequence
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.loading.resolve import Setup
from doppler_engine.text.stream import Detokenizer, StopFilter

R = TypeVar("R")


class Sample(ABC, Generic[R]):
    """`pieces` grows as text is released, and `result` is set at the end.

    `str()` names it in an error, and `names` in what probes save.
    """

    def __init__(self, sequence: Sequence, names: dict[str, Any]) -> None:
        self.sequence = sequence
        self.names = names
        self.failure: str | None = None
        self.pieces: list[str] = []
        self.result: R | None = None

    @abstractmethod
    def accept(self, draws: Draws, row: int) -> None: ...


class Token(NamedTuple):
    id: int
    text: str  # the whole characters that it adds
    logprob: float
    top: list[TopLogprob]

    @classmethod
    def of(cls, draws: Draws, row: int, text: str, top: int) -> "Token":
        """A plan may report more of the likeliest tokens than the `top` that this sample wants."""
        pairs = zip(draws.top_token_ids[row, :top].tolist(), draws.top_logprobs[row, :top].tolist(), strict=True)
        likeliest = [TopLogprob(token_id=token, logprob=logprob) for token, logprob in pairs]
        return cls(int(draws.token_ids[row]), text, float(draws.logprobs[row]), likeliest)


class WindowScore(NamedTuple):
    logprobs: list[float]
    is_greedy: bool


class Window(Sample[WindowScore]):
    """Scores the last `scored` of `token_ids`."""

    def __init__(self, names: dict[str, Any], token_ids: list[int], scored: int, adaptation: Adaptation | None) -> None:
        super().__init__(Sequence(token_ids[:-1], None, 0, token_ids[-scored:], adaptation), names)
        self._logprobs: list[float] = []
        self._is_greedy = True

    def __str__(self) -> str:
        return f"record {self.names['id']!r}, window {self.names['window']}"

    def accept(self, draws: Draws, row: int) -> None:
        self._logprobs.append(float(draws.logprobs[row]))
        self.pieces.append("")  # the batcher pauses at a piece, so the token's logits can be taken before more come
        self._is_greedy &= bool(draws.top_token_ids[row, 0] == draws.token_ids[row])
        if len(self._logprobs) == len(self.sequence.targets):
            self.result = WindowScore(self._logprobs, self._is_greedy)


class Completion(Sample[Result]):
    def __init__(self, setup: Setup, prompt: Prompt, index: int) -> None:
        sampling, tokens = setup.sampling, prompt.token_ids
        sampler = Sampler(sampling, tokens, noise_key(setup.config.seed, tokens, prompt.stream, index))
        room = setup.config.kv_cache.max_seq_len - len(tokens)
        sequence = Sequence(tokens, sampler, min(decided(sampling.max_tokens), room), [], prompt.adaptation)
        super().__init__(sequence, {"id": prompt.id, "sample": index})
        self.prompt = prompt
        self._index = index
        self._stop_token_ids = frozenset(sampling.stop_token_ids)
        self._detokenizer = Detokenizer(setup.tokenizer, tokens)
        self._stop_filter = StopFilter(sampling.stop)
        self._top = sampling.top_logprobs
        self.tokens: list[Token] = []
        self.stop_token: Token | None = None

    def __str__(self) -> str:
        return f"prompt {self.prompt.id!r}, after {len(self.tokens)} tokens"

    def accept(self, draws: Draws, row: int) -> None:
        token = int(draws.token_ids[row])
        if token in self._stop_token_ids:
            self.stop_token = Token.of(draws, row, "", self._top)
            self.result = self._result("stop")
            return
        self.tokens.append(Token.of(draws, row, self._detokenizer.push(token), self._top))
        if reason := self._take(token, self.tokens[-1].text):
            self.result = self._result(reason)
        elif len(self.tokens) == self.sequence.max_draws:
            self.result = self._result("length")

    def _take(self, token: int, piece: str) -> FinishReason | None:
        """Release what can be of a token's text, and say if that ends the sample."""
        self._release(self._stop_filter.push(piece))
        return "stop" if self._stop_filter.stopped else None

    def _release(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def _result(self, reason: FinishReason) -> Result:
        self._release(self._stop_filter.flush())
        text, expected = "".join(self.pieces), self.prompt.expected
        return Result(
            id=self.prompt.id,
            sample=self._index,
            prompt=self.prompt.text,
            prompt_token_ids=list(self.prompt.token_ids),
            token_ids=[token.id for token in self.tokens],
            token_texts=[token.text for token in self.tokens],
            logprobs=[token.logprob for token in self.tokens],
            top_logprobs=[token.top for token in self.tokens] if self._top else None,
            text=text,
            finish_reason=reason,
            expected=expected.answers if expected else None,
            correct=expected.matches(text) if expected else None,
            metadata=self.prompt.metadata,
        )
