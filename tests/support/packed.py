"""A tiny Llama in each published quantised form, and its twin in f32 with the values that the form stands for."""

import json
import zlib

import numpy as np

from tests.support import tiny

# Groups of 32 and tiles of 128 leave a remainder in some of these.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS | weights}}
    groups["group_1"] = {"targets": ["LlamaAttention"], "weights": None}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


FORMS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "gptq_act_order": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "gptq_small_groups": {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
    "compressed": compressed(),
    "compressed_act_order": compressed(symmetric=False, actorder="group"),
    "compressed_fp8": compressed("float-quantized", type="float", num_bits=8, strategy="channel", group_size=None),
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8_whole": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "fp8_small_tiles": {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
}


def _integers(seed, below, *shape):
    return (np.random.PCG64(seed).random_raw(shape) % np.uint64(below)).astype(np.int64)


def _words(codes, order=range(8)):
    """Packs the last axis."""
    return sum(codes[:, column::8] << 4 * place for place, column in enumerate(order))


def _four_bits(form, seed, rows, columns):
    stated = FORMS[form].get("group_size", 64)
    groups = np.arange(columns) // (stated if stated > 0 else columns)
    if form.endswith(("act_order", "small_groups")):
        groups = groups[tiny.uniform(columns, columns).argsort()]  # the same for projections of one input
    codes, zeros = _integers(seed, 16, rows, columns), _integers(seed + 1, 16, rows, groups.max() + 1)
    zeros = np.full_like(zeros, 8) if form == "compressed" else zeros
    scales = (tiny.uniform(seed, *zeros.shape) / 100 + 0.03).astype(np.float16)
    values = ((codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)).astype(np.float32)
    if form == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
    elif form.startswith("gptq"):
        lowered = _words(zeros.T) - (0 if form == "gptq_v2" else 0x11111111)
        parts = {"qweight": _words(codes).T, "qzeros": lowered, "scales": scales.T, "g_idx": groups}
        parts["bias"] = np.zeros(rows, np.float16)
    else:
        parts = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": np.array([rows, columns])}
        if form != "compressed":
            parts |= {"weight_zero_point": _words(zeros.T).T, "weight_g_idx": groups}
    return values, {
        name: ("F16", each) if each.dtype == np.float16 else ("I32", each.astype("<i4")) for name, each in parts.items()
    }


def _eight_bits(form, seed, rows, columns):
    signs, magnitudes = _integers(seed, 2, rows, columns), _integers(seed + 1, 127, rows, columns)
    exponents, fractions = np.divmod(magnitudes, 8)
    floats = (1 - 2 * signs) * np.ldexp((exponents > 0) + fractions / 8, np.maximum(exponents, 1) - 7)
    tile = FORMS[form].get("weight_block_size") or ((1, columns) if form == "compressed_fp8" else (rows, columns))
    scales = stored = tiny.uniform(seed, -(-rows // tile[0]), -(-columns // tile[1])) / 2000 + np.float32(0.002)
    if form == "fp8_small_tiles":
        stored = (_integers(seed, 3, *scales.shape) + 117).astype(np.uint8)
        scales = np.ldexp(np.float32(1), stored.astype(int) - 127)
    parts = {
        "weight": ("F8_E4M3", (128 * signs + magnitudes).astype(np.uint8)),
        "weight_scale" + "_inv" * form.startswith("fp8"): ("U8" if stored.dtype == np.uint8 else "F32", stored),
    }
    if form == "fp8_whole":
        parts["weight_scale_inv"] = parts["activation_scale"] = ("F32", stored.reshape(()))
    return floats.astype(np.float32) * scales.repeat(tile[0], 0).repeat(tile[1], 1)[:rows, :columns], parts


def write(folder, form, edit=None, **changes):
    """Returns the quantised checkpoint and its twin. `edit` may alter the first's (dtype, array) pairs."""
    settings, stored = tiny.SETTINGS | SIZES | changes, {}
    tensors = tiny.random_tensors(settings)
    for name, values in tensors.items():
        if "_proj.weight" not in name:
            stored[name] = "F32", values
            continue
        tensors[name], parts = (_eight_bits if "fp8" in form else _four_bits)(
            form, zlib.crc32(name.encode()), *values.shape
        )
        stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    if edit:
        edit(stored)
    header, data = {}, b""
    for name, (dtype, array) in stored.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    tiny.write_small_files(folder / form, settings | {"quantization_config": FORMS[form]})
    text = json.dumps(header).encode()
    (folder / form / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder / form, tiny.write_checkpoint(
        folder / "twin", "F32", edit=lambda own: own.update(tensors), **SIZES | changes
    )
