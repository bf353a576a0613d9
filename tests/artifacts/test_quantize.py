"""Our encoders, judged by the gguf package's decoders, and `model.quantize`."""

import logging
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import doppler_engine as de
from doppler_engine.artifacts import quantize
from doppler_engine.artifacts.tensor import stored_shape
from tests.support import tiny
from tests.support.artifacts import checkpoint_of, sample, seeded

UP = "model.layers.0.mlp.up_proj.weight"


def round_trip(values, format):
    blocks = quantize.encode(values, format)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])[..., : values.shape[-1]]


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("format", "bound", "scale"),
    [
        ("q8_0", 0.008, 1),
        ("q5_0", 0.045, 1),
        ("q4_k", 0.074, 1),
        ("q4_k", 0.074, 1e-4),
        ("q5_k", 0.038, 1),
        ("q6_k", 0.019, 1),
        ("q6_k", 0.019, 1e-2),
    ],
)
def test_the_error_on_rows_that_are_no_whole_blocks(format, bound, scale):
    # Laying each group's range on the 16 codes, with no search, gives 0.078.
    values = gaussian(200, 592) * np.float32(scale)
    assert np.linalg.norm(round_trip(values, format) - values) / np.linalg.norm(values) < bound


@seeded(100)
@given(arrays(np.float32, (2, 256), elements=st.floats(-1024, 1024, width=32)))
@pytest.mark.filterwarnings("error")
def test_k_quants_stay_within_a_step_of_any_values(values):
    extent = values.max(axis=1, initial=0) - values.min(axis=1, initial=0)
    for format, steps in (("q4_k", 15), ("q5_k", 31), ("q6_k", 29)):
        assert (np.abs(round_trip(values, format) - values).max(axis=1) <= extent / steps + 1e-6).all()


@pytest.mark.parametrize("format", ["q8_0", "q4_k", "q5_k", "q6_k"])
def test_a_rows_bytes_do_not_depend_on_the_rows_beside_it(format, monkeypatch):
    values = gaussian(3, 7, 300)
    whole = quantize.encode(values, format)
    monkeypatch.setattr(quantize, "_JOB_VALUES", 1)
    np.testing.assert_array_equal(quantize.encode(values, format), whole)
    np.testing.assert_array_equal(quantize.encode(values[2, 5:6, :256], format)[0, :144], whole[2, 5, :144])


@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_a_run_is_that_of_the_decoded_matrices_with_all_else_as_stored(format, checkpoints, tmp_path):
    def encode_matrices(tensors):
        for name, values in tensors.items():
            if values.ndim == 2:
                tensors[name] = round_trip(values, format if "layers" in name else "q8_0")

    decoded = tiny.write_checkpoint(tmp_path / "model", edit=encode_matrices, **tiny.VARIANTS["biased_f32"])
    assert sample(checkpoints("biased_f32"), quantize=format) == sample(decoded)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.gate.weight",
        "model.layers.0.block_sparse_moe.gate.weight",
        "model.layers.0.block_sparse_moe.router.layer.weight",
        "model.layers.0.mlp.router.weight",
        "model.layers.0.mlp.experts.down_proj_bias",
        "model.layers.0.conv.conv.weight",
        "model.layers.0.linear_attn.conv1d.weight",
        "transformer.wpe.weight",
    ],
)
def test_routers_biases_and_convolutions_are_kept_however_large(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", edit=lambda tensors: tensors.update({name: gaussian(64, 256)}))
    checkpoint = checkpoint_of(folder, quantize="q4_k")
    assert (checkpoint.tensor(name, (64, 256)).format, checkpoint.tensor(UP, (101, 72)).format) == ("bf16", "q4_k")


def test_transposed_matrices_are_encoded_along_their_inputs_or_refused(checkpoints):
    name, shape = "transformer.h.0.mlp.c_fc.weight", (36, 144)
    values = checkpoint_of(checkpoints("gpt2")).tensor(name, shape).whole()
    encoded = checkpoint_of(checkpoints("gpt2"), quantize="q4_k").tensor(name, shape)
    np.testing.assert_array_equal(encoded.whole(), round_trip(values.T, "q4_k").T)
    with pytest.raises(de.ConfigError, match=r"model\.quantize: .*experts.* stack of transposed"):
        sample(checkpoints("gpt_oss"), quantize="q8_0")


def test_encoding_again_is_announced_and_never_enlarges(checkpoints, doppler, caplog):
    caplog.set_level(logging.INFO)
    for first, second, words in (("q8_0", "q4_k", "adds to their error"), ("q4_k", "q8_0", "in q4_k stay so")):
        doppler("convert", checkpoints("plain"), first, f"model.quantize={first}")
        assert checkpoint_of(first, quantize=second).tensor(UP, (101, 72)).format == "q4_k"
        assert words in caplog.text


def test_a_sweep_loads_each_precision(experiment, doppler):
    assert doppler("sweep", experiment, "model.quantize=null,q8_0,q4_k", "output.dir=out")[0] == 0
    assert len({path.read_bytes() for path in Path("out").rglob("results.jsonl")}) == 3


@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_random_weights_are_drawn_from_a_few_encoded_rows(format, monkeypatch):
    encoded, encode = [], quantize.encode
    monkeypatch.setattr(
        quantize, "encode", lambda values, format: encoded.append(len(values)) or encode(values, format)
    )
    tensor = checkpoint_of("random:8b", quantize=format).tensor(UP, (14336, 4096))
    stored = tensor.stored(0, 1000)
    assert (stored.shape, sum(encoded)) == (stored_shape(format, (1000, 4096)), 16)
    assert len({row.tobytes() for row in stored}) == 1000
    np.testing.assert_array_equal(tensor.stored(700, 1000), stored[700:])
    assert tensor.widened(0, 100).std() == pytest.approx(0.02, rel=0.05)


def test_q4_k_m_gives_more_bits_to_the_head_some_layers_and_rows_that_are_no_whole_blocks():
    checkpoint = checkpoint_of("random:135m", quantize="q4_k_m")

    def formats(module, *shape):
        return [checkpoint.tensor(f"model.layers.{layer}.{module}.weight", shape).format for layer in range(30)]

    # As in llama.cpp's file of SmolLM2-135M.
    wider = [layer in (0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29) for layer in range(30)]
    assert formats("mlp.down_proj", 576, 1536) == ["q6_k" if more else "q4_k" for more in wider]
    assert formats("self_attn.v_proj", 192, 576) == ["q8_0" if more else "q5_0" for more in wider]
    assert set(formats("mlp.up_proj", 1536, 576)) == {"q5_0"}
    assert checkpoint.tensor("model.embed_tokens.weight", (49152, 576)).format == "q8_0"
