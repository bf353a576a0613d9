"""What the tests of artifacts share."""

import functools
import io
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import doppler_engine as de
from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.sources import open_checkpoint
from doppler_engine.bundled import CONF
from doppler_engine.conversion.description import checked_model
from doppler_engine.loading.tokenizer import load_chat_template, load_tokenizer
from tests.support import tiny

PASSAGE = (CONF / "experiment" / "data" / "passage.txt").read_text(encoding="utf-8")
AWKWARD_TEXTS = [
    "1234567",
    "I'M we'LL it's",
    "Hello  1",
    "   three spaces,    four\tand a tab ",
    "line\r\nbreaks\n\n\n  here\n",
    "東京 is é \U0001f600",
    "<think>x</think> <|im_end|><|im_start|>a<|endoftext|>",
    "",
    PASSAGE,
]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def seeded(examples):
    """The same examples every time, and nothing stored between runs."""
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set; docs/architecture.md says what it names")
    return Path(os.environ[variable])


@functools.cache
def _stock_model():
    return de.load_config().model


def model_of(source, **changes):
    """Composing a config takes longer than most of these tests."""
    name = str(Path(source).absolute() if Path(source).exists() else source)
    return replace(_stock_model(), source=name, **changes)


def checkpoint_of(source, **changes):
    return open_checkpoint(model_of(source, **changes), 0, Digests(afresh=True))


def check_fully(source):
    """All that a run checks of a checkpoint before it reads weights, but for its digests."""
    model, checkpoint = model_of(source), checkpoint_of(source, verify=False)
    load_tokenizer(model, checkpoint)
    load_chat_template(model, checkpoint)
    return checked_model(model, checkpoint)[1]


@functools.cache
def _config(*overrides):
    return tiny.config("/", "sampling.max_tokens=4", *overrides)


def sample(source, *overrides, **changes):
    """`changes` are to the `model` section."""
    config = replace(_config(*overrides), model=model_of(source, **changes))
    return tiny.generate(config, ["Hello, <|turn|> 12"])[0]


def logprobs(source, token_ids, *overrides):
    config = tiny.score_config(source, tiny.write_records([{"token_ids": token_ids}]), *overrides)
    return de.run(config).results[0].logprobs[1:]


def flip_bit(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit_json(path, edit):
    edit(content := json.loads(path.read_text(encoding="utf-8")))
    tiny.write_json(path, content)


def sentencepiece_model(**options):
    """Trained on the bundled passage. Unless `options` say otherwise, it is made as Llama 2's was."""
    import sentencepiece

    like_llama = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.split(". ")),
        model_writer=(model := io.BytesIO()),
        minloglevel=2,
        num_threads=1,
        **like_llama | options,
    )
    return model.getvalue()
