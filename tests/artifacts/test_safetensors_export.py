"""`doppler convert --format safetensors`, and merging adapters. tests/oracle loads the results in Transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import adapters, gguf_files, tiny
from tests.support.artifacts import checkpoint_of, logprobs, sample
from tests.support.marks import thorough

UP = "model.layers.0.mlp.up_proj"
TOKENS = tiny.token_prompt(30)["token_ids"]
EXPORT = ("--format", "safetensors")


@pytest.mark.parametrize("name", ["plain", thorough("gpt_oss_mxfp4"), thorough("gemma3_multimodal")])
def test_an_export_has_every_tensor_and_runs_as_its_source(name, checkpoints, doppler):
    assert doppler("convert", checkpoints(name), "out", *EXPORT, "--shard-bytes", 50_000)[0] == 0
    ours, source = checkpoint_of("out"), checkpoint_of(checkpoints(name))
    assert len(ours.manifest.weights) > 1
    assert set(ours.tensors) == {each.removesuffix("_blocks") for each in source.tensors}
    assert {tensor.format for tensor in ours.tensors.values()} == {"bf16"}
    assert "quantization_config" not in ours.json("config.json")
    assert sample("out", "task.chat=true") == sample(checkpoints(name), "task.chat=true")


def test_gguf_is_exported_with_its_tokenizer_and_template(tmp_path, doppler):
    source = gguf_files.write(tmp_path / "m.gguf")
    assert doppler("convert", source, "out", *EXPORT)[0] == 0
    assert sample("out", "task.chat=true") == sample(source, "task.chat=true")
    # Transformers would fill in its family's own for these.
    settings, tokenizer = (checkpoint_of("out").json(name) for name in ("config.json", "tokenizer_config.json"))
    assert [settings[f"{name}_token_id"] for name in ("bos", "eos", "pad")] == [tiny.BOS, tiny.EOS, None]
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_adapters_are_merged_at_their_scales(checkpoints, doppler):
    using = adapters.using((adapters.write_peft("a"), 0.5), (adapters.write_peft("b", 1, 2, ["up_proj"]), -1.0))
    assert doppler("convert", checkpoints("plain"), "out", using, *EXPORT, "--dtype", "f32")[0] == 0
    (a, b), (other_a, other_b) = adapters.matrices()[UP], adapters.matrices(1, 2)[UP]
    expected = checkpoint_of(checkpoints("plain")).tensors[f"{UP}.weight"].whole() + b @ a - 2 * other_b @ other_a
    np.testing.assert_allclose(load_file("out/model.safetensors")[f"{UP}.weight"], expected, atol=1e-6)
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "float32"
    np.testing.assert_allclose(logprobs("out", TOKENS), logprobs(checkpoints("plain"), TOKENS, using), atol=1e-4)


@pytest.mark.thorough
def test_rdrr_is_merged_too_and_before_it_is_quantised(checkpoints, doppler):
    using = adapters.using(adapters.write_peft("a"))
    for name, *options in (
        ("rdrr",),
        ("q8_0", "model.quantize=q8_0"),
        ("bf16", *EXPORT),
        ("f32", *EXPORT, "--dtype", "f32"),
    ):
        assert doppler("convert", checkpoints("plain"), name, using, *options)[0] == 0
    assert sample("rdrr") == sample("bf16") != sample(checkpoints("plain"))
    assert sample("q8_0") == sample("f32", quantize="q8_0")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([*EXPORT, "model.quantize=q8_0"], "safetensors are written unquantised"),
        (["--dtype", "f16"], "--dtype is for --format safetensors"),
        ([*EXPORT, "--dtype", "f16"], "too large for f16"),
        ([*EXPORT, "adapters=[{source: ./other, scale: 1.0}]"], "it was made for another model"),
    ],
)
def test_a_refused_export_leaves_nothing(options, words, tmp_path, doppler):
    source = tiny.write_checkpoint(tmp_path / "model", edit=lambda tensors: tensors[f"{UP}.weight"].fill(1e6))
    adapters.write_peft("other", model=tiny.SETTINGS | {"intermediate_size": 7})
    status, _, error = doppler("convert", source, "out", *options)
    assert (status, words in error) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]
