"""A checkpoint's tokenizer, chat template and stop tokens. None of them is ever guessed."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.config.views import Model
from doppler_engine.errors import InputError, refuse
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.textfile import read_text

# The jobs of a sweep nearly always have the same one, and that of a draft model.
_tokenizer = lru_cache(maxsize=2)(Tokenizer)


def load_tokenizer(model: Model, checkpoint: Checkpoint) -> Tokenizer:
    if model.tokenizer:
        return _tokenizer(read_text(Path(model.tokenizer)), model.tokenizer)
    definition = checkpoint.text("tokenizer.json")
    if definition is None:
        raise refuse("model.tokenizer", f"{checkpoint.source} has no tokenizer.json; give the path of one")
    return _tokenizer(definition, f"the tokenizer.json of {checkpoint.source}")


def load_chat_template(model: Model, checkpoint: Checkpoint) -> ChatTemplate | None:
    source: Any = (
        read_text(Path(model.chat_template)) if model.chat_template else checkpoint.text("chat_template.jinja")
    )
    if source is None:
        source = checkpoint.json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = next(
            (entry.get("template") for entry in source if isinstance(entry, dict) and entry.get("name") == "default"),
            None,
        )
    return ChatTemplate(source, _special_tokens(checkpoint)) if isinstance(source, str) else None


def end_of_sequence_ids(checkpoint: Checkpoint, settings: dict[str, Any], tokenizer: Tokenizer) -> tuple[int, ...]:
    """The three places that name such tokens often disagree, and a model may end on any of them."""
    found: list[Any] = []
    for named in (settings.get("eos_token_id"), checkpoint.json("generation_config.json").get("eos_token_id")):
        found += named if isinstance(named, list) else [named]
    if token := _special_tokens(checkpoint).get("eos_token"):
        found.append(tokenizer.token_id(token))
    if not all(token is None or type(token) is int for token in found):
        raise InputError(f"{checkpoint.source}: eos_token_id must be a token id or a list of them")
    return tuple(sorted({token for token in found if token is not None}))


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    settings = checkpoint.json("tokenizer_config.json")
    # As in Transformers, the older file counts only where the newer format is not in use.
    older = {} if "added_tokens_decoder" in settings else checkpoint.json("special_tokens_map.json")
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in (settings | older).items()
    }
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
