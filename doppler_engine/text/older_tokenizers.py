"""Tokenizers from tokenizer.model, or vocab.json and merges.txt. `settings` is the tokenizer_config.json."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from doppler_engine.errors import InputError, reading
from doppler_engine.text import definitions
from doppler_engine.text.definitions import SPACE, Piece, PieceKind
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.textfile import read_json_object, read_lines

Settings = Mapping[str, Any]

# A protobuf message with another appended is the two merged. This one is normalizer_spec {add_dummy_prefix: false}.
_WITHOUT_PREFIX = b"\x1a\x02\x18\x00"
_MAX_ADDED = 1 << 16


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer.model. We split out the special tokens first, since the package would treat them as text."""

    def __init__(self, path: Path, settings: Settings) -> None:
        import sentencepiece  # most checkpoints do not need it

        with reading(path):
            try:
                if not (model := path.read_bytes()):
                    raise InputError(f"{path} is empty")
                first = sentencepiece.SentencePieceProcessor(model_proto=model)
                bare = sentencepiece.SentencePieceProcessor(model_proto=model + _WITHOUT_PREFIX)
                pieces = [_piece(first, token) for token in range(first.get_piece_size())]
            except (RuntimeError, ValueError) as error:
                raise InputError(f"{path} is not a usable SentencePiece model: it is truncated or damaged") from error
        self._first = bare if settings.get("add_prefix_space") is False else first
        self._later = bare if settings.get("legacy") is False else self._first
        pieces = _with_added(pieces, settings, path)
        self._whole = {piece.text: token for token, piece in enumerate(pieces) if piece.stays_whole}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._whole, key=len, reverse=True)))})")
        start = first.bos_id() if settings.get("add_bos_token", True) and first.bos_id() >= 0 else None
        end = first.eos_id() if settings.get("add_eos_token") and first.eos_id() >= 0 else None
        self._marks = [[] if token is None else [token] for token in (start, end)]
        prefix = self._first.normalize("a").startswith(SPACE)
        super().__init__(definitions.sentencepiece(pieces, prefix, start, end), str(path))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._splitter.split(text)):
            ids += [self._whole[part]] if index % 2 else (self._later if index else self._first).encode(part)
        return [*self._marks[0], *ids, *self._marks[1]] if add_special_tokens else ids


def _piece(processor: Any, token: int) -> Piece:
    tests = {
        PieceKind.UNKNOWN: processor.is_unknown,
        PieceKind.CONTROL: processor.is_control,
        PieceKind.BYTE: processor.is_byte,
    }
    kind = next((kind for kind, test in tests.items() if test(token)), PieceKind.NORMAL)
    return Piece(processor.id_to_piece(token), kind, processor.get_score(token))


def vocabulary_tokenizer(vocabulary: Path, merges: Path, settings: Settings, model_type: object) -> Tokenizer:
    """A byte-level BPE tokenizer. The files name no pre-tokenizer, so the tokenizer's class or model type decides."""
    user = str(settings.get("tokenizer_class") or model_type).removesuffix("Fast")
    splitter = next((each for each in definitions.splitters().values() if user in each.used_by), None)
    if splitter is None or settings.get("add_prefix_space"):
        raise InputError(
            f"{vocabulary}: how this {user} splits text is not known; give model.tokenizer a tokenizer.json"
        )
    ids = read_json_object(vocabulary)
    if not all(type(token) is int for token in ids.values()) or sorted(ids.values()) != list(range(len(ids))):
        raise InputError(f"{vocabulary} must give each token a number of its own, counting from 0")
    named = {name: _content(value) for name, value in settings.items() if name.endswith("_token")}
    special = {*splitter.special_tokens, *named.values()}
    pieces = [
        Piece(text, PieceKind.CONTROL if text in special else PieceKind.NORMAL, 0)
        for text in sorted(ids, key=ids.__getitem__)
    ]
    pieces = _with_added(pieces, settings, vocabulary)
    pairs = [line.rstrip("\n") for line in read_lines(merges) if line != "\n" and not line.startswith("#version")]
    ids = {piece.text: token for token, piece in enumerate(pieces)}
    start, end = (
        ids.get(named.get(name) or "") if settings.get(f"add_{name}") else None for name in ("bos_token", "eos_token")
    )
    return Tokenizer(definitions.byte_level(pieces, pairs, splitter, start, end), f"{vocabulary} with {merges.name}")


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _with_added(pieces: list[Piece], settings: Settings, origin: Path) -> list[Piece]:
    added = settings.get("added_tokens_decoder", {})
    limit = len(pieces) + _MAX_ADDED
    if not isinstance(added, dict) or not all(
        key.isdecimal() and int(key) < limit and isinstance(token, dict) and _content(token)
        for key, token in added.items()
    ):
        raise InputError(f"the added tokens that go with {origin} must each have an id and a content")
    by_id = dict(enumerate(pieces))
    for key, token in added.items():
        if any(token.get(flag) for flag in ("lstrip", "rstrip", "single_word")):
            raise InputError(f"{origin}: the added token {token['content']} has flags that need a tokenizer.json")
        if int(key) not in by_id or not by_id[int(key)].stays_whole:
            kind = PieceKind.CONTROL if token.get("special") else PieceKind.USER_DEFINED
            by_id[int(key)] = Piece(token["content"], kind, 0)
    return [
        by_id.get(token) or Piece(f"[PAD{token}]", PieceKind.UNUSED, 0) for token in range(max(by_id, default=-1) + 1)
    ]
