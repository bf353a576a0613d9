"""A draft model's checkpoint, checked against the target's."""

from dataclasses import replace

from doppler_engine.backends.capacity import Capacity
from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.views import DraftSpeculationConfig, ModelConfig
from doppler_engine.errors import refuse
from doppler_engine.graph.graph import Graph
from doppler_engine.runtime.checkpoint_text import differing_tokens, load_tokenizer
from doppler_engine.runtime.opened_model import Architecture, architecture_of, standing_at
from doppler_engine.runtime.residence import Residence
from doppler_engine.text.tokenizer import Tokenizer


class DraftSetup(Architecture):
    """It never sees text, so its chat template and stop tokens are not read."""

    def graph(self, capacity: Capacity) -> Graph:
        return self.decoder(capacity.positions, scoring=False)


def draft_model(config: InferenceConfig, settings: DraftSpeculationConfig) -> ModelConfig:
    """As a `model` section. A tokenizer that the config gives stands for both models."""
    return replace(config.model, **vars(settings.draft))


def prepare_draft(
    config: InferenceConfig, settings: DraftSpeculationConfig, tokenizer: Tokenizer, residence: Residence
) -> DraftSetup:
    model = draft_model(config, settings)
    with standing_at("speculative.draft", vars(settings.draft)):
        draft = DraftSetup(**vars(architecture_of(model, residence.checkpoint(model, config.seed))))
        own_tokenizer = load_tokenizer(model, draft.checkpoint)
    for token, own, theirs in differing_tokens(own_tokenizer, tokenizer, draft.spec.vocabulary):
        # An id that only one of them has is padding, or a further special token.
        if own and theirs:
            problem = f"its tokenizer differs from the model's: token {token} is {own!r}, not {theirs!r}"
            raise refuse("speculative.draft.source", problem)
    if (context := draft.spec.context) < config.kv_cache.max_seq_len:
        raise refuse("kv_cache.max_seq_len", f"must be at most {context}, the context of the draft model")
    return draft
