"""A tiny Gemma 3, and the two artifacts that Doppler (JavaScript) made of it."""

import shutil

import numpy as np
import pytest

from tests.oracle import record
from tests.support import tiny
from tests.support.artifacts import checkpoint_of, flip_bit, folder_from, logprobs, sample

TOKENS = tiny.token_prompt(42)["token_ids"]


@pytest.fixture
def samples():
    return folder_from("DOPPLER_RDRR_SAMPLES")


@pytest.mark.parametrize(("name", "words"), [("f16", "7 of 8 files verified by SHA-256"), ("q4k", "by non-standard")])
def test_they_verify_until_a_bit_is_flipped(name, words, samples, doppler, tmp_path):
    status, output, _ = doppler("verify", samples / name)
    assert (status, words in output) == (0, True)
    copy = shutil.copytree(samples / name, tmp_path / name, copy_function=shutil.copyfile)
    flip_bit(copy / "shard_00002.bin", 123_456)
    status, output, _ = doppler("verify", copy)
    assert (status, "shard_00002.bin is damaged" in output) == (1, True)


def test_their_tensors_and_settings_are_the_sources(samples):
    source, exact, quantised = (checkpoint_of(samples / name) for name in ("source", "f16", "q4k"))
    assert source.tensor_names() == exact.tensor_names() == quantised.tensor_names()
    errors = []
    for name, tensor in source.tensors.items():
        assert exact.tensor(name, tensor.shape).equals(tensor)
        if (other := quantised.tensor(name, tensor.shape)).format == "q4_k":
            errors.append(np.linalg.norm(other.whole() - tensor.whole()) / np.linalg.norm(tensor.whole()))
        else:
            assert other.equals(tensor)
    print("relative errors from", min(errors), "to", max(errors))
    assert errors == pytest.approx([0.08] * 14, abs=0.005)
    assert sample(samples / "f16") == sample(samples / "source")


@pytest.mark.oracle
def test_they_score_as_transformers_does(samples):
    import torch

    model, logits = record.load_model(samples / "source"), {}
    for name in ("f16", "q4k"):
        if name == "q4k":
            weights = {name: torch.tensor(each.whole()) for name, each in checkpoint_of(samples / name).tensors.items()}
            assert model.load_state_dict(weights, strict=False).unexpected_keys == []
        with torch.no_grad():
            logits[name] = model(torch.tensor([TOKENS])).logits[0]
        expected = logits[name].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].numpy()
        found = logprobs(samples / name, TOKENS)
        print(name, "largest difference:", np.abs(found - expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    print("logits differ by", change := float((logits["q4k"] - logits["f16"]).norm() / logits["f16"].norm()))
    assert change == pytest.approx(0.23, abs=0.05)
