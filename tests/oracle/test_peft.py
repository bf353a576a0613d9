"""Adapters and training against PEFT and PyTorch's autograd, in float32."""

import math

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.models.family import read_architecture
from doppler_engine.tasks.train.schedule import starting_values
from tests.support import adapters, gguf_files, runs, tiny, training
from tests.support.families import DISTINCT, FAMILIES
from tests.support.marks import hardware

pytestmark = pytest.mark.oracle
TRAINABLE = ["plain", *(name for name in DISTINCT if not read_architecture(FAMILIES[name], ())[0].untrainable_block)]
TOKENS = tiny.token_prompt(70)["token_ids"]


def base_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def their_logprobs(model, token_ids):
    import torch

    ids = torch.tensor([token_ids])
    return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def assert_scores_as_peft(folder, adapter, *changes):
    from peft import PeftModel

    base = base_model(folder)
    plain = their_logprobs(base, TOKENS).detach().numpy()
    theirs = their_logprobs(PeftModel.from_pretrained(base, adapter).eval(), TOKENS).detach().numpy()
    records = tiny.write_records([{"token_ids": TOKENS}])
    [ours] = de.run(tiny.score_config(folder, records, adapters.using(adapter), *changes)).results
    assert np.abs(theirs - plain).max() > 0.05
    np.testing.assert_allclose(ours.logprobs[1:], theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "device", "settings"),
    [
        ("plain", "numpy", {"use_rslora": True}),
        ("plain", "numpy", {"rank_pattern": {"0.mlp.up_proj": 7}, "alpha_pattern": {".*v_proj": 20}}),
        hardware("plain", "wgpu", {}),
        ("gpt2", "numpy", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        ("gpt_neox", "numpy", {"target_modules": ["query_key_value", "dense"]}),
        ("phi3", "numpy", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("deepseek_v3", "numpy", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("gemma2", "numpy", {}),
        ("qwen3", "numpy", {}),
        ("gemma3_multimodal", "numpy", {"target_modules": r".*language_model.*_proj"}),
        ("gemma3_multimodal", "numpy", {"target_modules": ["q_proj", "v_proj"]}),
        *(hardware(name, "wgpu", {}) for name in ("gemma2", "qwen3")),
    ],
)
def test_an_adapter_that_peft_saved(name, device, settings, checkpoints, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    lora = LoraConfig(**{"r": 4, "target_modules": adapters.ALL, "init_lora_weights": False} | settings)
    get_peft_model(base_model(checkpoints(name)), lora).save_pretrained(tmp_path / "saved")
    assert_scores_as_peft(checkpoints(name), tmp_path / "saved", f"backend={device}")


@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "name", ["plain", "gemma3", "gemma3_multimodal", "gpt2", "gpt_neox", "phi3", "gemma4_multimodal"]
)
def test_peft_loads_an_adapter_that_we_trained(name, checkpoints):
    run = de.run(training.config(checkpoints(name), "task.epochs=3", "task.optimizer.learning_rate=0.02"))
    assert_scores_as_peft(checkpoints(name), run.dir / "adapter")


@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_loads_one_that_we_trained_on_a_gguf_file(tmp_path):
    original = tiny.write_checkpoint(tmp_path / "model", dtype="F32", **gguf_files.SETTINGS)
    file = gguf_files.write(tmp_path / "model.gguf")
    run = de.run(training.config(file, "task.epochs=3", "task.optimizer.learning_rate=0.02"))
    assert_scores_as_peft(original, run.dir / "adapter")
    assert_scores_as_peft(original, run.dir / "adapter", f"model.source='{file}'")


def peft_twin(task, values):
    """PEFT's model with our parameters, and its A and B of each module."""
    import torch
    from peft import LoraConfig, get_peft_model

    lora, names = task.config.task.lora, {module.rpartition(".")[2] for module in task.parameters.matrices(values)}
    settings = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(names))
    model, matrices = get_peft_model(base_model(task.config.model.source), settings), {}
    for module, both in task.parameters.matrices(values).items():
        layer = model.base_model.model.get_submodule(module)
        matrices[module] = layer.lora_A.default.weight, layer.lora_B.default.weight
        for weight, ours in zip(matrices[module], both, strict=True):
            weight.data = torch.tensor(ours)
    assert model.get_nb_trainable_parameters()[0] == len(values)
    return model, matrices


def their_losses(model, examples):
    import torch

    return torch.cat([-their_logprobs(model, each.token_ids.tolist())[each.counts[1:].tolist()] for each in examples])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "device", "changes"),
    [
        *((name, "numpy", []) for name in TRAINABLE),
        ("plain", "numpy", ["task.lora.target_modules=[v_proj,down_proj]"]),
        *((name, "wgpu", []) for name in ("qwen3", "gemma2")),
        *(hardware(name, "wgpu", []) for name in ("plain", "mistral", "qwen2", "gemma3")),
        hardware("plain", "wgpu", ["kernels=portable", "task.lora.target_modules=[v_proj,down_proj]"]),
    ],
)
def test_gradients_match_autograd(name, device, changes, checkpoints):
    config = training.config(checkpoints(name), f"backend={device}", "task.batch_size=5", *changes)
    with runs.loaded(config) as task:
        examples, values, losses, gradients = training.gradients_at_random(task)
    model, matrices = peft_twin(task, values)
    (theirs := their_losses(model, examples)).sum().backward()
    np.testing.assert_allclose(losses, theirs.detach(), rtol=0, atol=1e-4)
    for module, both in task.parameters.matrices(gradients).items():
        for ours, weight in zip(both, matrices[module], strict=True):
            assert training.relative_error(ours, weight.grad.numpy()) < 1e-4, module


@pytest.mark.parametrize("device", ["numpy", hardware("wgpu")])
def test_twenty_steps_follow_pytorchs_curve(device, checkpoints):
    import torch

    optimizer = [f"task.optimizer.{each}" for each in ("learning_rate=0.01", "weight_decay=0.1", "warmup_steps=4")]
    batches = ["task.epochs=10", "task.batch_size=2", "task.gradient_accumulation=2"]
    with runs.loaded(training.config(checkpoints("qwen3"), f"backend={device}", *optimizer, *batches)) as task:
        ours = list(task.run(range(task.sample_count), None))
    model, matrices = peft_twin(task, starting_values(task.parameters, task.config.seed))
    weights = [weight for both in matrices.values() for weight in both]
    adam = torch.optim.AdamW(weights, lr=0.01, weight_decay=0.1)
    rates = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda done: (done + 1) / 4 if done < 4 else (1 + math.cos(math.pi * (done - 4) / 16)) / 2
    )
    for line in ours:
        (loss := their_losses(model, task.schedule.examples(line.id)).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        assert line.loss == pytest.approx(loss.item(), rel=1e-4)
        assert line.gradient_norm == pytest.approx(norm.item(), rel=1e-3)
        adam.step()
        rates.step()
        adam.zero_grad()
    assert len(ours) == 20
    assert ours[-2].loss < 0.8 * ours[0].loss
    assert min(line.gradient_norm for line in ours) < 1 < max(line.gradient_norm for line in ours)
