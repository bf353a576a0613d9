"""One sample as it grows: its tokens, its text, and when it ends."""

from typing import Literal

from doppler_engine.backends.sampler import Sampler, noise_key
from doppler_engine.backends.step import Draws
from doppler_engine.runtime.prompts import Prompt
from doppler_engine.runtime.results import Result, TopLogprob
from doppler_engine.runtime.scheduler import Sequence
from doppler_engine.runtime.setup import Setup
from doppler_engine.text.stream import Detokenizer, StopFilter


class Sample:
    def __init__(self, setup: Setup, prompt: Prompt, index: int) -> None:
        config = setup.config
        self.prompt = prompt
        self._index = index
        self._stop_token_ids = frozenset(config.sampling.stop_token_ids)
        self._detokenizer = Detokenizer(setup.tokenizer, prompt.token_ids)
        self._stop_filter = StopFilter(config.sampling.stop)
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[list[TopLogprob]] | None = [] if config.sampling.top_logprobs else None
        sampler = Sampler(
            config.sampling, prompt.token_ids, noise_key(config.seed, prompt.token_ids, prompt.stream, index)
        )
        self.sequence = Sequence(
            sampler, min(config.sampling.max_tokens, config.kv_cache.max_seq_len - len(prompt.token_ids))
        )
        self.pieces: list[str] = []
        self.result: Result | None = None

    @property
    def length(self) -> int:
        return len(self._token_ids)

    def accept(self, draws: Draws, row: int) -> None:
        token = int(draws.token_ids[row])
        if token in self._stop_token_ids:
            self._finish("stop")
            return
        self._token_ids.append(token)
        self._logprobs.append(float(draws.logprobs[row]))
        if self._top_logprobs is not None:
            pairs = zip(draws.top_token_ids[row].tolist(), draws.top_logprobs[row].tolist(), strict=True)
            self._top_logprobs.append([TopLogprob(token_id=top, logprob=logprob) for top, logprob in pairs])
        self._release(self._stop_filter.push(self._detokenizer.push(token)))
        if self._stop_filter.stopped:
            self._finish("stop")
        elif len(self._token_ids) == self.sequence.max_draws:
            self._finish("length")

    def _release(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._release(self._stop_filter.flush())
        self.result = Result(
            id=self.prompt.id,
            sample=self._index,
            prompt=self.prompt.text,
            prompt_token_ids=list(self.prompt.token_ids),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs,
            text="".join(self.pieces),
            finish_reason=reason,
            metadata=self.prompt.metadata,
        )
