"""Writing RDRR, and reading what we or Doppler (JavaScript) wrote."""

import hashlib
import io
import json
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import doppler_engine as de
from doppler_engine.artifacts import hub
from doppler_engine.artifacts.k_quants import encode_q4_k
from doppler_engine.artifacts.rdrr import blake
from doppler_engine.cli.main import main
from doppler_engine.config.tree import get_at, leaves, set_at
from doppler_engine.conversion import description
from doppler_engine.conversion.convert import convert
from tests.support import gguf_files, tiny
from tests.support.artifacts import (
    LFS_POINTER,
    check_fully,
    checkpoint_of,
    edit_json,
    flip_bit,
    model_of,
    sample,
    seeded,
)

UP = "model.layers.0.mlp.up_proj.weight"
SHARD = "shard_00001.bin"


@pytest.fixture(scope="module")
def converted(checkpoints, tmp_path_factory):
    """With shards of an odd size, so that they are cut inside values."""
    folder = tmp_path_factory.mktemp("rdrr")
    assert main(["convert", str(checkpoints("plain")), str(folder), "--shard-bytes", "50001"]) == 0
    return folder


@pytest.fixture
def artifact(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "artifact")


@pytest.fixture
def foreign(artifact):
    """With no more than Doppler (JavaScript) writes."""
    edit_json(artifact / "manifest.json", lambda content: content.update(metadata={}))
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (artifact / name).unlink()
    return artifact


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_conversion_runs_as_its_source_does(converted, checkpoints, doppler):
    assert sample(converted, "task.chat=true") == sample(checkpoints("plain"), "task.chat=true")
    manifest = json.loads((converted / "manifest.json").read_text())
    assert sum("spans" in tensor for tensor in manifest["tensors"].values()) >= 3
    for shard in manifest["shards"]:
        assert hashlib.sha256((converted / shard["filename"]).read_bytes()).hexdigest() == shard["hash"]
    status, output, _ = doppler("verify", converted)
    assert (status, output.splitlines()[-1]) == (0, "9 of 9 files verified by SHA-256")


@pytest.mark.parametrize("format", ["q8_0", "q4_k", "q4_k_m"])
def test_a_quantised_conversion_is_repeatable_and_runs_as_quantising_on_load_does(format, checkpoints, doppler):
    shutil.copytree(checkpoints("plain"), "copy")
    for source, destination in ((checkpoints("plain"), "first"), ("copy", "second")):
        assert doppler("convert", source, destination, f"model.quantize={format}", "--shard-bytes", 9999)[0] == 0
    assert contents("first") == contents("second")
    assert sample("first") == sample("copy", quantize=format) != sample("copy")


def test_gguf_is_converted_with_its_tokenizer_and_template(tmp_path, doppler):
    source = gguf_files.write(tmp_path / "m.gguf")
    assert doppler("convert", source, "out")[0] == 0
    assert sample("out", "task.chat=true") == sample(source, "task.chat=true")


def test_a_given_template_goes_into_the_artifact(foreign, doppler):
    Path("t.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    assert doppler("convert", foreign, "out", "model.chat_template=t.jinja")[0] == 0
    assert sample("out", "task.chat=true").prompt_token_ids == [tiny.BOS, *b"Hello, ", tiny.TURN, *b" 12", tiny.EOS]


def test_a_failed_conversion_leaves_nothing(tmp_path, doppler):
    source = tiny.write_checkpoint(tmp_path / "model", edit=lambda tensors: tensors[UP].fill(np.nan))
    status, _, error = doppler("convert", source, "out", "model.quantize=q4_k", "--shard-bytes", 1000)
    assert (status, f"{UP} has values that are not finite" in error) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["."], "not an empty folder"),
        (["out", "model.chat_template=bad.jinja"], "bad.jinja, line 2: not a valid template"),
        (["loop"], "not an empty folder"),
        (["out", "seed=1"], "seed: is not for `doppler convert`"),
        (["out", "model.quantize=q3"], "must be one of q8_0, q4_k"),
        (["out", "--shard-bytes", 0], "raise --shard-bytes"),
    ],
)
def test_a_bad_request_is_refused(arguments, words, artifact, doppler):
    Path("bad.jinja").write_text("\n{% if")
    Path("loop").symlink_to("loop")
    status, _, error = doppler("convert", artifact, *arguments)
    assert (status, words in error) == (2, True)


def test_nobody_is_told_to_delete_an_artifacts_manifest(converted, doppler):
    status, _, error = doppler("manifest", converted)
    assert (status, "is an RDRR artifact" in error, "delete" in error) == (2, True, False)


def test_verify_names_each_bad_file_with_both_digests(artifact, doppler):
    before = contents(artifact)
    flip_bit(artifact / SHARD)
    flip_bit(artifact / "tokenizer.json")
    (artifact / "shard_00002.bin").write_bytes(b"short")
    (artifact / "shard_00003.bin").unlink()
    status, output, _ = doppler("verify", artifact)
    assert (status, output.splitlines()[-1]) == (1, "not intact: 4 faults")
    assert "lacks the file shard_00003.bin" in output
    for name in (SHARD, "tokenizer.json", "shard_00002.bin"):
        old, new = (hashlib.sha256(files[name]).hexdigest() for files in (before, contents(artifact)))
        assert any(name in line and f"expected SHA-256 {old}, found {new}" in line for line in output.splitlines())


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "damage", "runs_unverified"),
    [
        (SHARD, flip_bit, True),
        ("config.json", rewrite(lambda data: data.replace(b"500.0", b"5000.0")), True),
        ("manifest.json", rewrite(lambda data: data.replace(b'"BF16"', b'"F16"')), True),
        ("chat_template.jinja", Path.touch, True),
        (SHARD, rewrite(lambda data: data[:-1]), False),
        (SHARD, rewrite(lambda data: LFS_POINTER), False),
        (SHARD, Path.unlink, False),
        ("manifest.json", rewrite(lambda data: data[:99]), False),
        ("manifest.json", rewrite(lambda data: b"[" * 100_000), False),
    ],
)
def test_a_run_refuses_a_changed_file(name, damage, runs_unverified, artifact, caplog):
    damage(artifact / name)
    with pytest.raises(de.InputError, match=name):
        sample(artifact)
    with nullcontext() if runs_unverified else pytest.raises(de.InputError, match=name):
        sample(artifact, verify=False)
    assert ("is not verified" in caplog.text) == runs_unverified


def test_an_artifact_in_a_folder_of_a_hub_repository(converted, tmp_path, monkeypatch):
    (below := tmp_path / "commit" / "models" / "tiny").mkdir(parents=True)

    def fetch(repository, revision, names):
        for path in (path for path in converted.iterdir() if f"models/tiny/{path.name}" in names):
            shutil.copy(path, below)
        return tmp_path / "commit"

    monkeypatch.setattr(hub, "fetch", fetch)
    assert sample("owner/name/models/tiny") == sample(converted)


def test_a_link_out_of_the_folder_is_refused(artifact, tmp_path):
    (artifact / SHARD).symlink_to((artifact / SHARD).rename(tmp_path / "elsewhere"))
    with pytest.raises(de.InputError, match=f"{SHARD} is a link to .* outside"):
        sample(artifact)


# The manifest's own fields can describe these. They have none for biases in the FFN, Llama 3's RoPE and the rest.
DESCRIBED = ("linear", "tied_f16_sharded", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3_multimodal")
OTHERS = ("biased_f32", "llama3", "gpt2", "granitemoe", "qwen3_moe", "gpt_oss_mxfp4", "lfm2", "qwen3_5_multimodal")


@pytest.mark.thorough
@pytest.mark.parametrize("name", DESCRIBED + OTHERS)
def test_each_family_is_converted_and_described_exactly_or_not_at_all(name, checkpoints):
    convert(model_of(checkpoints(name), quantize="q4_k"), Path("out"), None, lambda done, total: None)
    expected, content = sample(checkpoints(name), quantize="q4_k"), json.loads(Path("out/manifest.json").read_text())
    assert "Q4_K_M" in {tensor["dtype"] for tensor in content["tensors"].values()}
    assert (content["inference"] is not None) == (name in DESCRIBED)
    if name in DESCRIBED:
        tiny.write_json(Path("out/manifest.json"), content | {"metadata": {}})
    assert sample("out") == expected


def _layers(*types):
    return {"layerPattern": {"type": "custom", "layerTypes": types}}


# What Doppler (JavaScript) writes for these, where it differs from what we can describe.
THEIR_FIELDS = {
    "qwen3_5_multimodal": (
        {"linearNumKeyHeads": 2, "linearKeyHeadDim": 12, "linearNumValueHeads": 4, "linearValueHeadDim": 10}
        | {"linearConvKernelDim": 4, "linearNormMode": "shared"},
        _layers("linear_attention", "full_attention", "linear_attention")
        | {"attention": {"attentionOutputGate": True, "outputGateType": "swish"}}
        | {
            "rope": {"ropeTheta": 300, "mropeInterleaved": True, "mropeSection": [2, 1, 1], "partialRotaryFactor": 0.25}
        },
    ),
    "lfm2": (
        {"intermediateSize": 70},
        _layers("conv", "full_attention", "conv") | {"normalization": {"postAttentionNorm": False}},
    ),
    "gpt_oss_mxfp4": (
        {},
        {
            "ffn": {"activation": "silu", "swigluLimit": 1.5},
            "rope": {"ropeTheta": 150000, "ropeScalingType": "yarn", "ropeScalingFactor": 32}
            | {"yarnBetaFast": 32, "yarnBetaSlow": 1, "yarnOriginalMaxPos": 4096}
            | {"ropeLocalTheta": None, "ropeLocalScalingType": "yarn", "ropeLocalScalingFactor": 32}
            | {"ropeLocalYarnBetaFast": 32, "ropeLocalYarnBetaSlow": 1, "ropeLocalYarnOriginalMaxPos": 4096},
        },
    ),
    "ernie4_5": ({}, {"rope": {"ropeInterleaved": True}}),
}


@pytest.mark.parametrize("name", THEIR_FIELDS)
def test_a_family_runs_from_the_fields_that_the_other_engine_writes(name, checkpoints, doppler, monkeypatch):
    def restate(content):
        sizes, blocks = THEIR_FIELDS[name]
        content["metadata"], content["architecture"] = {}, content["architecture"] | sizes
        for block, fields in blocks.items():
            content["inference"][block] |= fields

    monkeypatch.setattr(description, "_reads_back", lambda *arguments: True)
    assert doppler("convert", checkpoints(name), "out")[0] == 0
    edit_json(Path("out/manifest.json"), restate)
    Path("out/config.json").unlink()
    assert sample("out") == sample(checkpoints(name))


def test_a_tokenizer_that_is_named_by_hub_id_is_fetched_unless_one_is_given(
    foreign, checkpoints, tmp_path, monkeypatch
):
    def fetch(repository, revision, names):
        if repository != "owner/name":
            raise de.InputError(f"{repository} is gated")
        return tmp_path / "commit"

    monkeypatch.setattr(hub, "fetch", fetch)
    (tmp_path / "commit").mkdir()
    path, expected = (
        (foreign / "tokenizer.json").rename(tmp_path / "commit/tokenizer.json"),
        sample(checkpoints("plain")),
    )
    edit_json(foreign / "manifest.json", lambda content: content.update(tokenizer={"hfModel": "owner/name"}))
    assert sample(foreign) == expected
    assert tiny.resolved(tiny.config(foreign)).files()[path] == "tokenizer"
    edit_json(foreign / "manifest.json", lambda content: content.update(tokenizer={"modelId": "owner/other"}))
    with pytest.raises(de.ConfigError, match=r"model\.tokenizer: .* from the hub, but owner/other is gated"):
        sample(foreign)
    assert sample(foreign, tokenizer=str(path)) == expected


def test_a_template_that_is_only_named_must_be_given(foreign, checkpoints):
    edit_json(foreign / "manifest.json", lambda content: content["inference"].update(chatTemplate={"type": "llama3"}))
    with pytest.raises(de.InputError, match=r"only names its chat template \(llama3\).*model\.chat_template"):
        sample(foreign, "task.chat=true")
    Path("t.jinja").write_text(tiny.CHAT_TEMPLATE)
    expected = sample(checkpoints("plain"), "task.chat=true")
    assert sample(foreign, "task.chat=true", chat_template="t.jinja") == expected


def test_a_structured_json_head_supplies_what_the_config_leaves_to_it(foreign):
    def add_head(content):
        content["modelType"] = "structured_json_head"
        content["inference"]["structuredJsonHead"] = {"maxTokens": 9, "temperature": 0.5, "maxOutputChars": 70}

    edit_json(foreign / "manifest.json", add_head)
    left = [
        "task=structured",
        "task.choices=[a]",
        "sampling.max_tokens=auto",
        "task.max_output_chars=auto",
        "sampling.temperature=0.25",
    ]
    with de.Engine(tiny.config(foreign, *left)) as engine:
        sampling, task = engine.config.sampling, engine.config.task
    assert (sampling.max_tokens, sampling.temperature, task.max_output_chars) == (9, 0.25, 70)


def test_older_and_newer_spellings(foreign, checkpoints):
    def respell(content):
        for shard in content["shards"]:
            shard["fileName"] = shard.pop("filename")
            del shard["index"], shard["offset"]
        tensors = content.pop("tensors")
        gate, up = tensors.pop(UP.replace("up_", "gate_")), tensors.pop(UP)
        spans = [span for part in (gate, up) for span in part.get("spans", [part])]
        tensors[UP.replace("up_", "gate_up_")] = gate | {"spans": spans, "size": 2 * up["size"], "shape": [202, 72]}
        renamed = {name.replace("model.", "language_model.model."): entry for name, entry in tensors.items()}
        tiny.write_json(foreign / "tensors.json", renamed)
        content.update(version="1", tensorsFile="tensors.json", novel=1)
        content["inference"]["output"]["embeddingTranspose"] = True
        content["tokenizer"]["file"] = (foreign / "tokenizer.json").rename(foreign / "t.json").name

    edit_json(foreign / "manifest.json", respell)
    assert sample(foreign) == sample(checkpoints("plain"))


@pytest.mark.parametrize("layout", ["row", "col", "flat"])
def test_q4_k_layouts(layout, foreign):
    values = tiny.uniform(0, 101, 72)
    runs = {"row": values, "col": values.T, "flat": values.reshape(1, -1)}[layout]
    blocks = encode_q4_k(np.pad(runs, ((0, 0), (0, -runs.shape[1] % 256)), constant_values=0.5).reshape(-1, 256))
    decoded = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K).reshape(len(runs), -1)[:, : runs.shape[1]]
    (foreign / "extra.bin").write_bytes(blocks)

    def add(content):
        place = {"shard": len(content["shards"]), "offset": 0, "size": blocks.size}
        content["tensors"][UP] = place | {"shape": [101, 72], "dtype": "Q4_K_M"}
        content["shards"].append(
            {"filename": "extra.bin", "size": blocks.size, "hash": hashlib.sha256(blocks).hexdigest()}
        )
        content["totalSize"] += blocks.size
        content["quantizationInfo"]["layout"] = "col" if layout == "col" else "row"

    edit_json(foreign / "manifest.json", add)
    expected = decoded.T if layout == "col" else decoded.reshape(101, 72)
    np.testing.assert_array_equal(checkpoint_of(foreign).tensor(UP, (101, 72)).widened(7, 90), expected[7:90])


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("version",), 2, "version must be 1"),
        (("hashAlgorithm",), "md5", "must be one of sha256, blake3"),
        (("shards", 0, "filename"), "../x.bin", "outside the checkpoint's folder"),
        (("tokenizer", "file"), "/tokenizer.json", "outside the checkpoint's folder"),
        (("totalSize",), 1, "totalSize is 1"),
        (("tensors", "model.norm.weight", "shape"), [73], r"144 bytes, but BF16 in the shape \[73\] takes 146"),
        (("tensors", "model.norm.weight", "offset"), 10**12, "past the end of shard"),
        (("tensors", "model.norm.weight", "shard"), 99, "one of the 5 shards"),
        (("tensors", "model.norm.weight", "dtype"), "W4A16", "stored as W4A16"),
        (("architecture", "numLayers"), 10**12, "numLayers is more than"),
        (("inference", "rope", "ropeScalingType"), "llama3", "ropeScalingType must be"),
        (("inference", "attention", "valueNorm"), True, "valueNorm must be false"),
        (("inference", "ffn", "activation"), "gelu", "no family has this inference.ffn.activation"),
        (("inference", "ffn", "swigluLimit"), 7, "llama in all else, which has no inference.ffn.swigluLimit=7"),
        (("inference", "rope", "partialRotaryFactor"), 0.25, "no inference.rope.partialRotaryFactor=0.25"),
        (("inference", "rope", "mropeInterleaved"), True, "no inference.rope.mropeInterleaved=true"),
        (("inference", "pipeline"), {"steps": []}, "pipeline must be null"),
        (("weightsRef",), {"artifactRoot": "x"}, "another artifact"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_refused_by_name(path, value, words, foreign):
    edit_json(foreign / "manifest.json", lambda content: set_at(content, path, value))
    with pytest.raises(de.InputError, match=words) as refusal:
        check_fully(foreign)
    assert str(foreign) in str(refusal.value)


@seeded(150)
@given(st.data())
def test_any_change_to_a_manifest_loads_or_is_refused(foreign, converted, data):
    content = json.loads((converted / "manifest.json").read_text())
    if data.draw(st.booleans()):
        content["metadata"] = {}
    paths = list(dict.fromkeys(path[:depth] for path, _ in leaves(content) for depth in range(1, len(path) + 1)))
    section = data.draw(st.sampled_from(list(content)))
    path = data.draw(st.sampled_from([path for path in paths if path[0] == section] or paths))
    value = data.draw(st.sampled_from([..., None, True, -1, 0, 3, 2.0, 0.5, 10**20, "", "x", [], [0], {}, {"a": 1}]))
    if value is ...:
        del get_at(content, path[:-1])[path[-1]]
    else:
        set_at(content, path, value)
    tiny.write_json(foreign / "manifest.json", content)
    with suppress(de.InputError):
        check_fully(foreign)


@pytest.mark.parametrize(
    ("length", "digest"),
    [
        (0, "fda1200e7626ed65703a9c8eb28987d8142bf29fcf7cf582e0c44cc7ad8a8ea8"),
        (65, "b5ef4905c6aa739c7c0573dc76813e0b6ef2da83aafbc212bb4e30181783671f"),
        (1025, "b74c0de1b15fd2449d0ca9d16e22a356275308cc3ca15c34659c6773168a5179"),
        (5000, "50e05dabcded754fc3d7c842e079ea8455d693a99535cb82a3ca245517ba6033"),
    ],
)
@pytest.mark.parametrize("chunks_at_once", [2, 8])
def test_the_variant_of_blake3_gives_the_formats_test_vectors(length, digest, chunks_at_once, monkeypatch):
    monkeypatch.setattr(blake, "_CHUNKS_AT_ONCE", chunks_at_once)
    assert blake.variant_blake3(io.BytesIO(bytes(index % 251 for index in range(length)))) == digest
