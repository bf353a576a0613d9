"""The blocks that keep a sequence's past in their own way, with the features that handle it."""

import numpy as np
import pytest

import doppler_engine as de
from tests.support import tiny

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("name", ["gemma4", "deepseek_v3", "granitemoehybrid"])]
PROMPT = {"token_ids": tiny.token_prompt(9)["token_ids"] * 8}
SETTINGS = ["sampling.max_tokens=12", "sampling.stop_token_ids=[]", "kv_cache.max_seq_len=128"]


def logprobs(folder, *changes):
    with de.Engine(tiny.config(folder, *changes, *SETTINGS)) as engine:
        first, again = (engine.generate([PROMPT])[0].logprobs for _ in range(2))
    assert first == again  # from the prefix cache
    return first


def test_speculation_and_a_lossless_cold_tier_change_no_bit(name, checkpoints):
    folder = checkpoints(name)
    expected = logprobs(folder)
    assert logprobs(folder, "speculative=draft", f"speculative.draft.source='{folder}'") == expected
    tiers = [
        "kv_cache=tiered",
        *(f"kv_cache.tiering.{each}" for each in ("hot_window=7", "compression={keys:none,values:none}")),
    ]
    assert logprobs(folder, *tiers) == expected


def test_quantised_weights_stay_close(name, checkpoints):
    found, expected = (logprobs(checkpoints(name), *changes)[0] for changes in (["model.quantize=q8_0"], []))
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.1)
