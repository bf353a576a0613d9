"""Log-probabilities of a prompt's own tokens. A plan that generates has logits only for the last of them."""

from dataclasses import dataclass, replace
from functools import cached_property

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.step import Draws
from doppler_engine.config.load import bundled_choice
from doppler_engine.config.views import PagedCacheConfig
from doppler_engine.runtime.machine import Machine
from doppler_engine.runtime.prompts import Prompt
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.sample import Sample, Token
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.setup import Setup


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
