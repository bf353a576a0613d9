"""Training that starts from an adapter."""

import json

import numpy as np
import pytest

import doppler_engine as de
from tests.support import adapters, tiny, training
from tests.support.artifacts import logprobs

TOKENS = tiny.token_prompt(30)["token_ids"]


@pytest.mark.parametrize(
    "settings", [{"rank": 3, "lora_alpha": 5}, {"rank": 2, "targets": ["v_proj"], "use_rslora": True}]
)
def test_training_starts_at_the_function_that_the_adapter_computes(settings, checkpoints):
    folder, start = checkpoints("plain"), adapters.write_peft("start", **settings)
    run = de.run(training.config(folder, "task.lora.source=start", "task.optimizer.learning_rate=1e-12"))
    found, expected = (logprobs(folder, TOKENS, adapters.using(each)) for each in (run.dir / "adapter", start))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert run.config.task.lora.source == str(start)
    assert str(start / "adapter_model.safetensors") in json.dumps(json.loads((run.dir / "receipt.json").read_text()))


def test_a_second_run_goes_on_from_the_loss_at_which_the_first_ended(checkpoints):
    whole = ["task.batch_size=5", "task.validation=data.jsonl", "task.optimizer.learning_rate=0.05"]
    first = de.run(training.config(checkpoints("plain"), *whole, "task.epochs=3"))
    second = de.run(training.config(checkpoints("plain"), *whole, f"task.lora.source={first.dir}/adapter"))
    assert second.results[0].loss == pytest.approx(first.results[-1].validation_loss, rel=1e-6)
    assert second.results[0].validation_loss < second.results[0].loss < first.results[0].loss


@pytest.mark.parametrize(
    ("settings", "change", "words"),
    [
        ({"rank": 4}, "seed=0", "task.lora.rank: must be at least 4"),
        (
            {"rank": 3},
            "task.lora.target_modules=[q_proj,k_proj,v_proj,o_proj]",
            "leaves out down_proj, gate_proj, up_proj",
        ),
        ({"rank": 3, "model": tiny.SETTINGS | {"intermediate_size": 7}}, "seed=0", "made for another model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(settings, change, words, checkpoints):
    with pytest.raises(de.InputError, match=words):
        de.run(
            training.config(
                checkpoints("plain"), f"task.lora.source={adapters.write_peft('start', **settings)}", change
            )
        )


@pytest.mark.thorough
def test_a_fused_module_goes_on_from_its_own_adapter(checkpoints):
    first = de.run(training.config(checkpoints("gpt_neox"), "task.optimizer.learning_rate=0.05"))
    start = [f"task.lora.source={first.dir}/adapter", "task.optimizer.learning_rate=1e-30"]
    second = de.run(training.config(checkpoints("gpt_neox"), *start))
    assert second.results[-1].adapter_sha256 == first.results[-1].adapter_sha256
