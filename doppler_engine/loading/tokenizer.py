"""A checkpoint's tokenizer, chat template and stop tokens. None of them is ever guessed."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import Checkpoint, stated_template
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import InputError, refuse
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.older_tokenizers import SentencePieceTokenizer, vocabulary_tokenizer
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.textfile import is_unicode, read_text

# The jobs of a sweep nearly always have the same one, and that of a draft model.
_tokenizer = lru_cache(maxsize=2)(Tokenizer)


def given_files(model: ModelConfig) -> dict[str, Path]:
    """The files that stand in for the checkpoint's own, by the names that those would have."""
    files = {"chat_template.jinja": Path(model.chat_template)} if model.chat_template else {}
    if not model.tokenizer:
        return files
    if (path := Path(model.tokenizer)).name.endswith("vocab.json"):
        merges = path.with_name(path.name.removesuffix("vocab.json") + "merges.txt")
        return files | {"vocab.json": path, "merges.txt": merges}
    return files | {"tokenizer.model" if ".model" in path.suffixes else "tokenizer.json": path}


def load_tokenizer(model: ModelConfig, checkpoint: Checkpoint) -> Tokenizer:
    given = given_files(model)
    if path := given.get("tokenizer.json"):
        return _tokenizer(read_text(path), str(path))
    if not model.tokenizer and (definition := checkpoint.text("tokenizer.json")) is not None:
        return _tokenizer(definition, f"the tokenizer.json of {checkpoint.source}")
    find = given.get if model.tokenizer else checkpoint.file
    # The older forms leave their special tokens to other files.
    added = {str(token): {"content": text} for text, token in checkpoint.json("added_tokens.json").items()}
    settings = {"added_tokens_decoder": added} | checkpoint.json("tokenizer_config.json") | special_tokens(checkpoint)
    if path := find("tokenizer.model"):
        return SentencePieceTokenizer(path, settings)
    if (vocabulary := find("vocab.json")) and (merges := find("merges.txt")):
        return vocabulary_tokenizer(vocabulary, merges, settings, checkpoint.json("config.json").get("model_type"))
    forms = "tokenizer.json, tokenizer.model, or vocab.json with merges.txt"
    raise refuse("model.tokenizer", f"{checkpoint.source} has no {forms}; give the path of one")


def differing_tokens(first: Tokenizer, second: Tokenizer, count: int) -> Iterator[tuple[int, str, str]]:
    """The ids below `count` whose texts differ, with both texts. One vocabulary can be stored in many forms."""
    if first.definition != second.definition:
        tokens = range(count)
        for token, one, other in zip(tokens, first.texts(tokens), second.texts(tokens), strict=True):
            if one != other:
                yield token, one, other


def chat_template_text(model: ModelConfig, checkpoint: Checkpoint) -> str | None:
    source = read_text(Path(model.chat_template)) if model.chat_template else checkpoint.text("chat_template.jinja")
    return stated_template(checkpoint.json("tokenizer_config.json")) if source is None else source


def load_chat_template(model: ModelConfig, checkpoint: Checkpoint) -> ChatTemplate | None:
    if (source := chat_template_text(model, checkpoint)) is None:
        return None
    return ChatTemplate(source, special_tokens(checkpoint) or _implied_tokens(model, checkpoint))


def _implied_tokens(model: ModelConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """For a checkpoint that names no special tokens, as in RDRR. A template would print them as nothing."""
    tokenizer = load_tokenizer(model, checkpoint)
    ends = end_of_sequence_ids(checkpoint, checkpoint.json("config.json"), tokenizer)
    ids = {"bos_token": tokenizer.start_tokens(), "eos_token": [token for token in ends if token >= 0][:1]}
    return {name: tokenizer.decode(tokens) for name, tokens in ids.items() if tokens}


def end_of_sequence_ids(checkpoint: Checkpoint, settings: dict[str, Any], tokenizer: Tokenizer) -> tuple[int, ...]:
    """The three places that name such tokens often disagree, and a model may end on any of them."""
    found: list[Any] = []
    for named in (settings.get("eos_token_id"), checkpoint.json("generation_config.json").get("eos_token_id")):
        found += named if isinstance(named, list) else [named]
    if token := special_tokens(checkpoint).get("eos_token"):
        found.append(tokenizer.token_id(token))
    if not all(token is None or type(token) is int for token in found):
        raise InputError(f"{checkpoint.source}: eos_token_id must be a token id or a list of them")
    return tuple(sorted({token for token in found if token is not None}))


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    settings = checkpoint.json("tokenizer_config.json")
    # As in Transformers, the older file counts only where the newer format is not in use.
    older = {} if "added_tokens_decoder" in settings else checkpoint.json("special_tokens_map.json")
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in (settings | older).items()
    }
    named = {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
    if broken := [name for name, token in named.items() if not is_unicode(token)]:
        raise InputError(f"{checkpoint.source}: its {broken[0]} is not valid Unicode")
    return named
