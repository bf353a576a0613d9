"""GGUF files from the gguf package. tests/oracle/test_llama_cpp.py has those from llama.cpp's own tools."""

import logging
import shutil
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import doppler_engine as de
from doppler_engine.artifacts import hub
from doppler_engine.artifacts.gguf.header import Metadata, read_header
from doppler_engine.artifacts.gguf.settings import find_architecture, transformers_settings
from doppler_engine.artifacts.tensor import BLOCKS
from doppler_engine.artifacts.views import columns_in_order
from doppler_engine.models.family import read_architecture
from doppler_engine.text.definitions import PieceKind
from tests.support import gguf_files, tiny
from tests.support.artifacts import LFS_POINTER, check_fully, checkpoint_of, sample, seeded
from tests.support.conversations import template
from tests.support.plans import tensor

Type = gguf.GGMLQuantizationType
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return gguf_files.write(tmp_path_factory.mktemp("gguf") / "plain.gguf")


def as_safetensors(folder, **changes):
    return tiny.write_checkpoint(folder, dtype="F32", **gguf_files.SETTINGS | changes)


def test_it_gives_the_bits_of_the_same_model_in_safetensors(plain, tmp_path):
    folder = as_safetensors(tmp_path / "model")
    for chat in ("task.chat=false", "task.chat=true"):
        assert sample(plain, chat) == sample(folder, chat)
    assert tiny.resolved(tiny.config(plain)).sampling.stop_token_ids == (tiny.EOS,)


def test_it_stops_where_its_template_ends_a_turn(tmp_path):
    path = gguf_files.write(tmp_path / "m.gguf", changes={"tokenizer.chat_template": template(end="<|turn|>\n")})
    [result] = tiny.generate(tiny.config(path, "task.chat=true", f"sampling.logit_bias={{{tiny.TURN}:100}}"), ["Hi"])
    assert (result.finish_reason, result.stop_token_id) == ("stop", tiny.TURN)


def random_blocks(dtype, rows, columns):
    values, size = gguf.GGML_QUANT_SIZES[dtype]
    # No byte is large, so that whichever of them are the scales, the values stay small.
    return (np.random.PCG64(0).random_raw((rows, columns // values * size)) & 0x17).astype(np.uint8)


@pytest.mark.parametrize("dtype", ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "Q4_1", "Q3_K", "IQ4_NL"])
def test_blocks_stay_if_there_is_a_kernel_and_are_otherwise_decoded_aloud(dtype, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    blocks, is_kept = random_blocks(Type[dtype], 256, 256), dtype not in ("Q4_1", "Q3_K", "IQ4_NL")
    tensors = tiny.random_tensors(gguf_files.SETTINGS) | {QUERY: (blocks, Type[dtype])}
    query = checkpoint_of(gguf_files.write(tmp_path / "m.gguf", tensors)).tensor(QUERY, (256, 256))
    assert query.format == (dtype.lower() if is_kept else "f32")
    assert (f"{dtype} are decoded" in caplog.text) != is_kept
    np.testing.assert_array_equal(query.widened(5, 201), gguf.dequantize(blocks, Type[dtype])[5:201])


@pytest.mark.parametrize(("runs", "format"), [(4, "q8_0"), (16, "f32")])
def test_reordered_columns_keep_their_blocks_where_none_is_cut(runs, format, plain):
    matrix, order = checkpoint_of(plain, quantize="q8_0").tensor(QUERY, (256, 256)), np.roll(np.arange(runs), 1)
    view = columns_in_order(matrix, order)
    assert view.format == format
    np.testing.assert_array_equal(view.widened(3, 9), np.roll(matrix.widened(3, 9), 256 // runs, axis=1))


@pytest.mark.parametrize("scaling", [{"rope_type": "linear", "factor": 2.5}, tiny.VARIANTS["yarn"]["rope_scaling"]])
def test_rope_scaling(scaling, tmp_path):
    keys = {"rope_type": "type", "factor": "factor", "original_max_position_embeddings": "original_context_length"}
    changes = {f"llama.rope.scaling.{keys[key]}": value for key, value in scaling.items()}
    path = gguf_files.write(tmp_path / "m.gguf", changes=changes)
    assert sample(path) == sample(as_safetensors(tmp_path / "model", rope_scaling=scaling))


def layers_of(name, keys):
    """Of a file of that architecture with four blocks. `keys` come after its name."""
    common = {key.removeprefix("llama."): value for key, value in gguf_files.metadata().items() if "llama." in key}
    values = {f"{name}.{key}": value for key, value in (common | {"block_count": 4} | keys).items()}
    metadata = Metadata(values | {"general.architecture": name}, "m.gguf", "")
    tensors = dict.fromkeys(("token_embd.weight", *"abc"), tensor(np.zeros((9, 256), np.float32)))
    return read_architecture(transformers_settings(find_architecture(metadata), metadata, tensors), ())[0].layers


def test_the_older_key_for_linear_scaling_counts_where_the_newer_is_missing():
    newer, older = {"rope.scaling.factor": 2.0}, {"rope.scale_linear": 2.0}
    assert layers_of("llama", older) == layers_of("llama", newer) != layers_of("llama", {})
    assert layers_of("llama", newer | {"rope.scale_linear": 3.0}) == layers_of("llama", newer)


def test_yarns_amplitude_follows_from_its_factor_alone(caplog):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    layers = layers_of("qwen3", yarn | {"rope.scaling.yarn_attn_factor": 0.878, "rope.scaling.yarn_ext_factor": 1.0})
    assert layers == layers_of("qwen3", yarn)
    assert layers[0].mixer.rope.amplitude == pytest.approx(1 + 0.1 * np.log(4))
    assert "yarn_attn_factor=0.878 is not applied" in caplog.text


def test_yarn_is_truncated_unless_the_file_says_otherwise():
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    stated = {flag: layers_of("llama", yarn | {"rope.scaling.yarn_truncate": flag}) for flag in (True, False)}
    assert layers_of("llama", yarn) == stated[True] != stated[False]


@pytest.mark.parametrize(
    ("name", "keys", "windows"),
    [
        ("gemma2", {}, [4096, None, 4096, None]),
        ("gemma3", {}, [None] * 4),
        ("gemma3", {"attention.sliding_window": 0}, [None] * 4),
        ("gemma3", {"attention.sliding_window": 8, "attention.sliding_window_pattern": 3}, [8, 8, None, 8]),
    ],
)
def test_windows_are_as_llama_cpp_takes_them(name, keys, windows):
    assert [layer.mixer.window for layer in layers_of(name, keys | {"attention.key_length": 32})] == windows


@pytest.mark.parametrize(
    ("keys", "attending"),
    [
        ({"vocab_size": 9}, [3]),
        ({"full_attention_interval": 2}, [1, 3]),
        ({"attention.recurrent_layers": [False, True, True, True]}, [0]),
    ],
)
def test_recurrent_layers_are_as_llama_cpp_takes_them(keys, attending):
    sizes = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    layers = layers_of("qwen35", keys | {f"ssm.{size}": 4 for size in sizes})
    assert [index for index, layer in enumerate(layers) if layer.mixer.name == "attention"] == attending


def test_an_alignment_that_is_no_power_of_two(tmp_path):
    writer, values = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama"), tiny.uniform(0, 2, 5)
    writer.data_alignment = 24
    writer.add_uint32("general.alignment", 24)
    for name, row in zip("ab", values, strict=True):
        writer.add_tensor(name, row)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    [(_, offset, size)] = read_header(path, "m.gguf").tensors["b"].spans
    assert path.read_bytes()[offset:][:size] == values[1].tobytes()


def test_a_split_file_runs_from_any_part_and_a_missing_part_is_named(plain, tmp_path):
    gguf_files.write(tmp_path / "m.gguf", split_max_tensors=6)
    first, second, third = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    assert sample(first) == sample(third) == sample(plain)
    with pytest.raises(de.InputError, match="must keep their names"):
        sample(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(de.InputError, match=f"lacks the file {second.name}"):
        sample(first)


def test_a_file_on_the_hub_is_fetched_with_its_parts_and_no_others(plain, tmp_path, monkeypatch):
    (snapshot := tmp_path / "snapshots" / ("c" * 40)).joinpath("Q8").mkdir(parents=True)
    gguf_files.write(tmp_path / "m.gguf", split_max_tensors=9)
    parts, asked = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)], []

    def fetch(repository, revision, names):
        asked.append((repository, revision, names))
        for part in (part for part in parts if f"Q8/{part}" in names):
            shutil.copy(tmp_path / part, snapshot / "Q8")
        return snapshot

    monkeypatch.setattr(hub, "fetch", fetch)
    monkeypatch.setattr(hub, "peek", lambda *arguments: b"")
    assert sample(f"owner/name/Q8/{parts[0]}") == sample(plain)
    assert asked[1:] == [("owner/name", snapshot.name, [f"Q8/{part}" for part in parts])]
    with pytest.raises(de.InputError, match=r"lacks the file other\.gguf"):
        sample("owner/name/other.gguf")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported; .*supported: .*llama"),
        ({"changes": {"general.type": "adapter"}}, "not a language model"),
        ({"changes": {"tokenizer.ggml.pre": "novel"}}, "pre 'novel' is not one of .*model.tokenizer"),
        ({"changes": {"tokenizer.ggml.model": "bert"}}, "'bert' is not supported"),
        ({"changes": {"tokenizer.ggml.token_type": None}}, "without tokenizer.ggml.token_type.*model.tokenizer"),
        ({"changes": {"tokenizer.ggml.normalizer.lowercase": True}}, "lowercase is not supported.*model.tokenizer"),
        ({"changes": {"tokenizer.ggml.eos_token_id": 999}}, "eos_token_id must be one of the 277"),
        ({"changes": {"llama.block_count": 10**9}}, "block_count must be less"),
        ({"changes": {"llama.embedding_length": None}}, "embedding_length is missing"),
        ({"changes": {"llama.attention.causal": False}}, "causal must be true"),
        ({"changes": {"llama.rope.scaling.type": "longrope"}}, "must be none, linear or yarn"),
        ({"changes": {"llama.feed_forward_length": 512}}, r"gate_proj.weight has the shape \[256, 256\]"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_run_is_refused_by_name(options, words, tmp_path):
    with pytest.raises(de.InputError, match=rf"m\.gguf.*{words}"):
        check_fully(gguf_files.write(tmp_path / "m.gguf", **options))


def test_an_unknown_key_or_tensor_is_not_passed_over(plain, tmp_path):
    path = gguf_files.write(tmp_path / "key.gguf", changes={"llama.attention.clamp_kqv": 8.0})
    with pytest.raises(de.InputError, match=r"not understood.*llama\.attention\.clamp_kqv"):
        sample(path)
    assert sample(path, ignore_settings=("llama.attention.clamp_kqv",)) == sample(plain)
    tensors = tiny.random_tensors(gguf_files.SETTINGS) | {"blk.0.novel": np.ones(4, np.float32)}
    with pytest.raises(de.InputError, match=r"does not use: blk\.0\.novel"):
        sample(gguf_files.write(tmp_path / "tensor.gguf", tensors))


def with_shorter_rows(data):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4
    return data[:at] + struct.pack("<Q", 128) + data[at + 8 :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-64], "truncated or damaged .* ends at byte"),
        (lambda data: data[:2000], "truncated or damaged"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], "of version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims 1,152,.* tensors"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "claims a text"),
        (with_shorter_rows, "contradicts the shapes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(damage, words, plain, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(damage(plain.read_bytes()))
    with pytest.raises(de.InputError, match=rf"m\.gguf .*{words}"):
        check_fully(path)


SCALARS = (st.integers(-(2**31), 2**31 - 1), st.booleans(), st.floats(width=32, allow_nan=False), st.text(min_size=1))
VALUES = st.one_of(*SCALARS, *(st.lists(scalar, min_size=1, max_size=4) for scalar in SCALARS))


@seeded(25)
@given(st.lists(VALUES, max_size=5), st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1))
def test_the_parser_reads_what_the_package_writes(tmp_path, values, shapes):
    tensors = {f"t{index}": tiny.uniform(index, *shape) for index, shape in enumerate(shapes)}
    changes = dict.fromkeys(gguf_files.metadata()) | {f"key{index}": value for index, value in enumerate(values)}
    header = read_header(path := gguf_files.write(tmp_path / "m.gguf", tensors, changes), "m.gguf")
    for index, value in enumerate(values):
        found = header.metadata[f"key{index}"]
        assert (np.float32(found) if isinstance(found, float) else found) == value
    for name, expected in tensors.items():
        [(_, offset, size)] = header.tensors[name].spans
        assert (header.tensors[name].shape, path.read_bytes()[offset:][:size]) == (expected.shape, expected.tobytes())


@seeded(120)
@given(st.data())
def test_a_damaged_header_loads_or_is_refused(plain, tmp_path, data):
    content = bytearray(plain.read_bytes())
    end = min(entry.spans[0].offset for entry in read_header(plain, "").tensors.values())
    # The vocabulary, in the middle, is most of the header and all alike.
    places = st.integers(0, 600) | st.integers(end - 1400, end) | st.integers(0, end)
    for at, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=2)):
        content[at] = byte
    (path := tmp_path / "m.gguf").write_bytes(content)
    with suppress(de.InputError):
        check_fully(path)


def test_block_sizes_and_kinds_of_token_are_the_packages():
    theirs = {name: block for name, block in BLOCKS.items() if name not in ("int4", "fp8")}
    assert {name: gguf.GGML_QUANT_SIZES[Type[name.upper()]] for name in theirs} == theirs
    assert {kind.name: kind.value for kind in PieceKind} == {kind.name: kind.value for kind in gguf.TokenType}


def test_metadata_of_every_type_is_read_as_the_package_wrote_it(tmp_path):
    def written(values):
        writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
        for key, (value, kind) in values.items():
            writer.add_key_value(key, value, gguf.GGUFValueType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return read_header(tmp_path / "a.gguf", "a.gguf").metadata

    values = {f"UINT{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)} | {f"INT{bits}": -2 for bits in (8, 16, 32, 64)}
    values |= {"FLOAT32": 1e-5, "FLOAT64": 0.1, "BOOL": True, "STRING": "é", "ARRAY": [[1, 2], [3]]}
    assert values.keys() == {kind.name for kind in gguf.GGUFValueType}
    assert written({kind: (value, kind) for kind, value in values.items()}) == values | {
        "general.architecture": "llama"
    }
    with pytest.raises(de.InputError, match="nested more than 8 deep"):
        written({"deep": ([[[[[[[[[1]]]]]]]]], "ARRAY")})
