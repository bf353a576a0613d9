"""Quantised checkpoints that their own libraries packed, against what those libraries decode."""

import importlib
import importlib.util
import sys
from types import ModuleType

import numpy as np
import pytest

from doppler_engine.artifacts.views import Permuted
from tests.oracle import record
from tests.oracle.test_peft import their_logprobs
from tests.support import packed, tiny
from tests.support.artifacts import checkpoint_of, logprobs

pytestmark = pytest.mark.oracle
TOKENS = tiny.token_prompt(70)["token_ids"]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}


def module_of(name, monkeypatch):
    """Imports one module and not its package, whose other parts need an older Transformers."""
    package = name.partition(".")[0]
    stand_in = ModuleType(package)
    stand_in.__path__ = importlib.util.find_spec(package).submodule_search_locations
    monkeypatch.setitem(sys.modules, package, stand_in)
    return importlib.import_module(name)


def assert_as_decoded(folder, section, pack, format):
    """`pack` gives a matrix's stored tensors, and its library's values for them in float32."""
    import torch
    from safetensors.torch import save_file

    model, stored = record.load_model(tiny.write_checkpoint(folder, "F32", **SIZES)), {}
    for name, weight in model.state_dict().items():
        if "_proj" not in name:
            stored[name] = weight
            continue
        with torch.no_grad():
            parts, values = pack(weight.clone())
        assert 0 < (values - weight).norm() < 0.2 * weight.norm()
        weight.copy_(values)
        stored |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    save_file(stored, folder / "model.safetensors")
    tiny.write_small_files(folder, tiny.SETTINGS | SIZES | {"quantization_config": section})
    ours = checkpoint_of(folder).tensors
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(ours[name].whole(), weight)
        assert (
            "_proj" not in name
            or (ours[name].compact if isinstance(ours[name], Permuted) else ours[name]).format == format
        )
    np.testing.assert_allclose(logprobs(folder, TOKENS), their_logprobs(model, TOKENS).detach(), rtol=0, atol=1e-4)


def ranges(weight, groups):
    """Each group's scale and zero point, as [row, group], and a layer whose weights lie within them."""
    import torch

    grouped = weight[:, groups.argsort()].reshape(len(weight), groups.max() + 1, -1)
    scales = ((grouped.amax(-1) - grouped.amin(-1)) / 12).half()
    zeros = (-grouped.amin(-1) / scales).round() + torch.randint(1, 3, scales.shape, generator=torch.manual_seed(0))
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.half()
    return linear, scales, zeros


def test_autoawq(tmp_path, monkeypatch):
    import torch

    gemm = module_of("awq.modules.linear.gemm", monkeypatch)

    def pack(weight):
        linear, scales, zeros = ranges(weight, torch.arange(weight.shape[1]) // 128)
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 128).T

    assert_as_decoded(tmp_path / "model", packed.FORMS["awq"] | {"group_size": 128}, pack, "int4")


@pytest.mark.parametrize(("size", "act_order"), [(128, False), (32, True), (-1, False)])
def test_autogptq(size, act_order, tmp_path, monkeypatch):
    import torch

    library = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)

    def pack(weight):
        rows, columns = weight.shape
        order = torch.randperm(columns, generator=torch.manual_seed(0)) if act_order else torch.arange(columns)
        layer, groups = library.QuantLinear(4, size, columns, rows, True), order // (size if size > 0 else columns)
        layer.pack(*ranges(weight, groups), groups.int())
        stored = dict(layer.state_dict())
        return stored, layer.float()(torch.eye(columns)).T

    assert_as_decoded(
        tmp_path / "model", packed.FORMS["gptq"] | {"group_size": size, "desc_act": act_order}, pack, "int4"
    )


@pytest.mark.parametrize(
    ("preset", "format"),
    [("W4A16", "int4"), ("W4A16_ASYM", "int4"), ("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("FP8_BLOCK", "fp8")],
)
def test_compressed_tensors(preset, format, tmp_path):
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, name = (
        preset_name_to_scheme(preset, ["Linear"]),
        "pack-quantized" if format == "int4" else "float-quantized",
    )
    compressor, arguments = BaseCompressor.get_value_from_registry(name), scheme.weights

    def pack(weight):
        rows, columns = weight.shape
        sizes = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, 128), "block": (128, 128)}
        height, width = sizes[arguments.strategy]
        tiles = weight.bfloat16().reshape(rows // height, height, -1, width)
        scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
        if arguments.strategy == "tensor":
            scales, zeros = scales.reshape(1), zeros.reshape(1)
        stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        assert stored["weight_scale"].dtype == torch.bfloat16
        return stored, compressor.decompress(stored | {"weight_scale": scales.float()}, scheme)["weight"]

    section = QuantizationConfig(config_groups={"group_0": scheme}, format=name, quantization_status="compressed")
    assert_as_decoded(tmp_path / "model", section.model_dump(mode="json"), pack, format)


def test_transformers_fp8(tmp_path):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())

    def pack(weight):
        stored = {
            name.removeprefix("m."): each
            for name, each in Fp8Quantize(quantizer).convert({"m.weight": [weight]}).items()
        }
        return stored, Fp8Dequantize(quantizer).convert(stored)["weight"]

    assert_as_decoded(folder := tmp_path / "model", quantizer.quantization_config.to_dict(), pack, "fp8")
    loaded = record.load_model(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    np.testing.assert_allclose(logprobs(folder, TOKENS), their_logprobs(loaded, TOKENS).detach(), rtol=0, atol=1e-4)
