"""Against values that record.py took from Transformers. These need no PyTorch."""

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.text.chat import normalised
from tests.oracle.record import CONVERSATION, NEW_TOKENS, PROMPT_LENGTHS, TEMPLATES, read_reference
from tests.support import tiny

PROMPTS = [tiny.token_prompt(length) for length in PROMPT_LENGTHS]
EXACTLY = [f"sampling.max_tokens={NEW_TOKENS}", "sampling.stop_token_ids=[]"]


def assert_matches(results, variant, tolerance):
    for result, expected in zip(results, read_reference()["models"][variant], strict=True):
        assert result.token_ids == expected["token_ids"]
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_greedy_tokens_and_logprobs(variant, backend, checkpoints):
    config = tiny.config(checkpoints(variant), backend, "kv_cache.dtype=f32", *EXACTLY)
    assert_matches(tiny.generate(config, PROMPTS), variant, 5e-5)


def test_an_f16_cache_stays_close(kernel_set, configure):
    assert_matches(tiny.generate(configure(*kernel_set, *EXACTLY), PROMPTS), "plain", 5e-3)


@pytest.mark.parametrize("spelling", ["rope_parameters", "text_config"])
def test_each_spelling_of_rope_gives_the_same_logits(spelling, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    settings = dict(tiny.SETTINGS)
    settings["rope_parameters"] = {"rope_theta": settings.pop("rope_theta"), **tiny.VARIANTS["llama3"]["rope_scaling"]}
    tiny.write_json(folder / "config.json", {"text_config": settings} if spelling == "text_config" else settings)
    assert_matches(tiny.generate(tiny.config(folder, "kv_cache.dtype=f32", *EXACTLY), PROMPTS), "llama3", 5e-5)


@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_text_and_ids(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES[name], encoding="utf-8")
    chat = tiny.resolved(tiny.config(folder)).chat_encoder(None, {}, "")
    text = chat.template.render(list(map(normalised, CONVERSATION)), None, {})
    assert {"text": text, "token_ids": chat.encode(text)} == read_reference()["chats"][name]
    assert chat.encode(text).count(tiny.BOS) == 1
    # One template drops the call and the other the last message, and Transformers lets that pass.
    with pytest.raises(de.InputError, match="the chat template drops"):
        tiny.generate(tiny.config(folder), [{"messages": CONVERSATION}])
