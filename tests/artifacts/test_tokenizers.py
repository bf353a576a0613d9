"""Tokenizers in other forms than tokenizer.json, against the packages that define them."""

import json
from pathlib import Path

import pytest
import sentencepiece

import doppler_engine as de
from doppler_engine.loading.tokenizer import load_tokenizer
from doppler_engine.text.stream import Detokenizer
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import gguf_files, tiny
from tests.support.artifacts import (
    AWKWARD_TEXTS,
    LFS_POINTER,
    check_fully,
    checkpoint_of,
    model_of,
    sentencepiece_model,
)


def tokenizer_of(source, **changes):
    return load_tokenizer(model_of(source, **changes), checkpoint_of(source))


@pytest.fixture
def folder(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", vocab_size=410)
    (folder / "tokenizer.json").unlink()
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc_cf", "vocab_size": 330},
    ],
)
def test_sentencepiece_from_the_checkpoint_a_file_or_a_conversion(options, folder, checkpoints, doppler):
    (path := folder / "tokenizer.model").write_bytes(model := sentencepiece_model(**options))
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert doppler("convert", folder, "out")[0] == 0
    given = tokenizer_of(checkpoints("plain"), tokenizer=str(path))
    for tokenizer in (tokenizer_of(folder), tokenizer_of("out"), given):
        for text in AWKWARD_TEXTS:
            ids = reference.encode(text)
            assert tokenizer.encode(text, add_special_tokens=True) == [reference.bos_id(), *ids]
            assert tokenizer.decode(ids) == reference.decode(ids)


def test_sentencepiece_keeps_special_tokens_whole_and_a_continuations_space(folder):
    (folder / "tokenizer.model").write_bytes(model := sentencepiece_model())
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    added = {"added_tokens_decoder": {"402": {"content": "<|turn|>", "special": True}}, "add_bos_token": False}
    for legacy, after in ((True, reference.encode("h")), (False, [reference.piece_to_id("h")])):
        tiny.write_json(folder / "tokenizer_config.json", added | {"legacy": legacy})
        tokenizer = tokenizer_of(folder)
        assert tokenizer.encode("the<|turn|>h</s>", add_special_tokens=True) == [
            *reference.encode("the"),
            402,
            *after,
            2,
        ]
    assert tokenizer.decode([402]) == "<|turn|>"
    assert Detokenizer(tokenizer, reference.encode("of")).push(*reference.encode("the")) == " the"


def test_a_grammar_works_on_the_tokenizers_that_we_build(folder, tmp_path):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    for source, stops in ((folder, "[2]"), (gguf_files.write(tmp_path / "m.gguf"), "auto")):
        settings = ["task=structured", "task.choices=['the é','of it']", f"sampling.stop_token_ids={stops}"]
        config = tiny.config(source, *settings)
        assert de.run(config).results[0].output in ("the é", "of it")


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_vocabulary_in_gguf(prefix, tmp_path):
    model = sentencepiece_model(add_dummy_prefix=prefix, allow_whitespace_only_pieces=True)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = list(range(reference.get_piece_size()))
    vocabulary = {
        "model": "llama",
        "tokens": reference.id_to_piece(ids),
        "scores": [reference.get_score(token) for token in ids],
        "token_type": [2, 3, 3] + [6 if reference.is_byte(token) else 1 for token in ids[3:]],
        "bos_token_id": 1 if prefix else None,
        "add_bos_token": None,
        "add_space_prefix": prefix,
    }
    changes = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tokenizer = tokenizer_of(gguf_files.write(tmp_path / "m.gguf", changes=changes))
    for text in AWKWARD_TEXTS:
        assert tokenizer.encode(text, add_special_tokens=True) == [1, *reference.encode(text)]
        assert tokenizer.decode(reference.encode(text)) == text


@pytest.fixture
def definition(folder):
    """A tokenizer.json with merges. The folder has it as vocab.json and merges.txt."""
    definition = tiny.byte_tokenizer()
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["1", "2"], ["Ġ", "Ġ"], ["'", "s"], ["#", "#"], ["e", "Ġ"]]
    ids = definition["model"]["vocab"]
    ids |= {text: 256 + index for index, text in enumerate([*tiny.SPECIAL_TOKENS, *map("".join, merges)])}
    definition["model"]["merges"] = merges
    tiny.write_json(folder / "vocab.json", ids)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges)]) + "\n", encoding="utf-8")
    tiny.write_json(folder / "added_tokens.json", {"<|turn|>": tiny.TURN})
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return json.dumps(definition)


def test_a_tokenizer_json_inside_gguf_comes_before_its_vocabulary(definition, tmp_path):
    path = gguf_files.write(tmp_path / "m.gguf", changes={"tokenizer.huggingface.json": definition})
    assert checkpoint_of(path).text("tokenizer.json") == definition


def test_a_gguf_vocabulary_composes_accents_if_it_says_so(tmp_path):
    tokenizer = tokenizer_of(gguf_files.write(tmp_path / "m.gguf", changes={"tokenizer.ggml.normalizer.nfc": True}))
    assert tokenizer.decode(tokenizer.encode("e\u0301", add_special_tokens=False)) == "\u00e9"


def test_vocab_and_merges_give_the_ids_of_the_tokenizer_json_and_go_into_the_receipt(folder, definition):
    reference, tokenizer = Tokenizer(definition, ""), tokenizer_of(folder)
    for text in [*AWKWARD_TEXTS, "## the<|turn|></s>"]:
        assert tokenizer.encode(text, add_special_tokens=True) == reference.encode(text, add_special_tokens=True)
    moved = [str((folder / name).rename(Path(name).absolute())) for name in ("vocab.json", "merges.txt")]
    receipt = json.loads((de.run(tiny.config(folder, "model.tokenizer=vocab.json")).dir / "receipt.json").read_text())
    assert set(moved) <= {file["path"] for file in receipt["files"] if file["role"] == "tokenizer"}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.model", b"", "tokenizer.model is empty"),
        ("tokenizer.model", b"no protobuf", "tokenizer.model is not a usable SentencePiece model"),
        ("tokenizer.model", LFS_POINTER, "tokenizer.model is a Git LFS pointer"),
        ("vocab.json", b'{"a": 5}', "vocab.json must give each token a number"),
        ("merges.txt", b"no such tokens", "merges.txt is not a usable tokenizer"),
        ("tokenizer_config.json", b"{}", "how this llama splits text is not known"),
        ("added_tokens.json", b'{"a": 99999999999}', "must each have an id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, words, folder, definition):
    (folder / name).write_bytes(content)
    with pytest.raises(de.InputError, match=words):
        check_fully(folder)
