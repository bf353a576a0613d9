"""A draft model's checkpoint, checked against the target's."""

from dataclasses import dataclass, replace

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.backends.capacity import Capacity
from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.views import DraftSpeculation, Model
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.graph.graph import Graph
from doppler_engine.models.decoder import build_decoder
from doppler_engine.models.family import read_architecture, text_settings
from doppler_engine.models.spec import ModelSpec
from doppler_engine.models.weights import Layout, Weights
from doppler_engine.runtime.checkpoint_text import load_tokenizer
from doppler_engine.runtime.residence import Residence
from doppler_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class DraftSetup:
    checkpoint: Checkpoint
    layout: Layout
    spec: ModelSpec

    def graph(self, capacity: Capacity) -> Graph:
        return build_decoder(self.spec, Weights(self.checkpoint, self.layout, self.spec), capacity.positions, False)


def draft_model(config: InferenceConfig, settings: DraftSpeculation) -> Model:
    """As a `model` section. A tokenizer that the config gives stands for both models."""
    return replace(config.model, **vars(settings.draft))


def prepare_draft(
    config: InferenceConfig, settings: DraftSpeculation, tokenizer: Tokenizer, residence: Residence
) -> DraftSetup:
    model = draft_model(config, settings)
    try:
        checkpoint = residence.checkpoint(model, config.seed)
        spec, layout = read_architecture(text_settings(checkpoint.json("config.json")), model.ignore_settings)
        own_tokenizer = load_tokenizer(model, checkpoint)
    except ConfigError as error:
        raise ConfigError(
            Fault(key.replace("model.", "speculative.draft."), text) for key, text in error.faults
        ) from error
    tokens = range(spec.vocabulary if own_tokenizer.definition != tokenizer.definition else 0)
    for token, own, theirs in zip(tokens, own_tokenizer.texts(tokens), tokenizer.texts(tokens), strict=True):
        # An id that only one of them has is padding, or a further special token.
        if own and theirs and own != theirs:
            problem = f"its tokenizer differs from the model's: token {token} is {own!r}, not {theirs!r}"
            raise refuse("speculative.draft.source", problem)
    if spec.context < config.kv_cache.max_seq_len:
        raise refuse("kv_cache.max_seq_len", f"must be at most {spec.context}, the context of the draft model")
    return DraftSetup(checkpoint, layout, spec)
