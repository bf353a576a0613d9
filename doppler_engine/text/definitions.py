"""Building a tokenizer.json from a vocabulary in another form: GGUF, SentencePiece, or vocab.json and merges.txt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml

SPACE = "\u2581"


class PieceKind(IntEnum):
    """Numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    kind: PieceKind
    score: float

    @property
    def stays_whole(self) -> bool:
        return bool(self.text) and self.kind in (PieceKind.UNKNOWN, PieceKind.CONTROL, PieceKind.USER_DEFINED)


@dataclass(frozen=True)
class Splitter:
    """conf/splitters.yaml says what the fields mean."""

    digits_apart: bool
    first_patterns: list[str]
    pattern: str | None
    composes: bool
    whole_words: bool
    adds_start: bool
    used_by: list[str]
    special_tokens: list[str]


@cache
def splitters() -> dict[str, Splitter]:
    return {name: Splitter(**fields) for name, fields in read_yaml(CONF / "splitters.yaml").items()}


def byte_level(
    pieces: Sequence[Piece], merges: Sequence[str], splitter: Splitter, start: int | None, end: int | None
) -> str:
    """A byte-level BPE tokenizer. A merge is two pieces with a space between. `start` and `end` are BOS and EOS."""
    bytes_as_text = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [{"type": "Digits", "individual_digits": True}] * splitter.digits_apart
    for pattern in filter(None, [*splitter.first_patterns, splitter.pattern]):
        steps.append({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    steps.append(bytes_as_text | {"use_regex": not splitter.pattern})
    parts = {
        "normalizer": {"type": "NFC"} if splitter.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes_as_text | {"use_regex": True},
    }
    model = {"merges": [merge.split(" ") for merge in merges], "ignore_merges": splitter.whole_words}
    return _definition(pieces, parts, model, start, end)


def sentencepiece(
    pieces: Sequence[Piece], prefix: bool, start: int | None, end: int | None, merges: Sequence[str] | None = None
) -> str:
    """A SentencePiece BPE tokenizer. With `prefix`, a space goes before each stretch between special tokens.

    Without `merges`, they follow from the scores.
    """
    normalizers = [{"type": "Prepend", "prepend": SPACE}] * prefix + [_replacing(" ", SPACE)]
    decoders = [_replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefix
    parts = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    model = {
        "merges": _implied_merges(pieces) if merges is None else [merge.split(" ") for merge in merges],
        "unk_token": next((piece.text for piece in pieces if piece.kind == PieceKind.UNKNOWN), None),
        "fuse_unk": True,
        "byte_fallback": any(piece.kind == PieceKind.BYTE for piece in pieces),
    }
    return _definition(pieces, parts, model, start, end)


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _implied_merges(pieces: Sequence[Piece]) -> list[tuple[str, str]]:
    """The BPE merges that the scores imply. SentencePiece merges by highest score, and among equals leftmost."""
    normal = {piece.text: piece.score for piece in pieces if piece.kind == PieceKind.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in normal
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in normal and text[cut:] in normal
    ]
    # A vocabulary that was converted without its scores is still in their order.
    if len(set(normal.values())) > 1:
        # Runs of spaces share one score. Growing the longest first is what working from the left comes to.
        merges.sort(key=lambda pair: (-normal[pair[0] + pair[1]], -len(pair[0])))
    return merges


def _definition(
    pieces: Sequence[Piece], parts: dict[str, Any], model: dict[str, Any], start: int | None, end: int | None
) -> str:
    # Those at the end only pad the model's head, and have no text.
    count = max((index + 1 for index, piece in enumerate(pieces) if piece.kind != PieceKind.UNUSED), default=0)
    ids: dict[str, int] = {}
    for index, piece in enumerate(pieces[:count]):
        ids.setdefault(piece.text, index)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": piece.text, "special": piece.kind != PieceKind.USER_DEFINED, **flags}
        for index, piece in enumerate(pieces)
        if piece.stays_whole and ids[piece.text] == index
    ]
    before, after = ([] if token is None else [str(token)] for token in (start, end))

    def marked(sequence: str) -> list[dict[str, Any]]:
        marks = [[{"SpecialToken": {"id": name, "type_id": 0}} for name in names] for names in (before, after)]
        return [*marks[0], {"Sequence": {"id": sequence, "type_id": 0}}, *marks[1]]

    template = {
        "type": "TemplateProcessing",
        "single": marked("A"),
        "pair": marked("A") + marked("B"),
        "special_tokens": {
            name: {"id": name, "ids": [int(name)], "tokens": [pieces[int(name)].text]} for name in before + after
        },
    }
    whole = {
        "version": "1.0",
        "added_tokens": added,
        **parts,
        "post_processor": template if before or after else None,
        "model": {"type": "BPE", "vocab": ids, **model},
    }
    return json.dumps(whole, ensure_ascii=False)
