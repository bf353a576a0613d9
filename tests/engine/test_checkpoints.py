"""What is accepted as a checkpoint, and how the rest is refused."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import doppler_engine as de
from doppler_engine.artifacts import hub
from tests.support import tiny
from tests.support.interventions import entry, intervening
from tests.support.probes import probe, probes
from tests.support.tiny import resolved

COMMIT = "c0ffee" + "0" * 34


def sample(folder, *overrides):
    return tiny.generate(tiny.config(folder, *overrides), ["Hello"])[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert"}, "'bert' is not supported; the nearest .* supported: .*llama"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported; supported: .*yarn"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor must be a positive number"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0, "bend": 1}}, "does not understand bend"),
        ({"rope_scaling": {"factor": 2.0}}, "does not understand factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "not understood.*rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.quant_method=None is not supported"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps must be a number"),
        ({"num_key_value_heads": 4}, "6 heads .* 4 key heads"),
        ({"edit": lambda tensors: tensors.pop("lm_head.weight")}, "lacks the tensor lm_head.weight"),
        ({"edit": lambda tensors: tensors.update({"model.norm.bias": np.ones(72)})}, "does not use: model.norm.bias"),
        (
            {"edit": lambda tensors: tensors.update({"model.norm.weight": np.ones(9)})},
            r"model.norm.weight has the shape \[9\].*\[72\]",
        ),
        ({"dtype": "I32"}, "stored as I32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_compute_is_refused_by_name(changes, words, tmp_path):
    with pytest.raises(de.InputError, match=words):
        sample(tiny.write_checkpoint(tmp_path / "model", **changes))


def test_an_absurd_head_width_is_refused_before_anything_is_computed_from_it(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    tiny.write_json(folder / "config.json", tiny.SETTINGS | {"hidden_size": 600_000_000})
    with pytest.raises(de.InputError, match="heads of 100,000,000 elements"):
        resolved(tiny.config(folder))


def test_harmless_settings_and_derived_tensors_change_nothing(checkpoints, tmp_path):
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6)}
    folder = tiny.write_checkpoint(
        tmp_path / "model", edit=lambda t: t.update(frequencies), sliding_window=None, use_cache=True, note="x"
    )
    with pytest.raises(de.InputError, match=r"model\.ignore_settings=\[note\]"):
        sample(folder)
    assert sample(folder, "model.ignore_settings=[note]") == sample(checkpoints("plain"))
    with pytest.raises(de.ConfigError, match="cannot be ignored"):
        sample(folder, "model.ignore_settings=[note,rope_theta]")


def test_a_stored_head_is_used_aloud_if_it_differs_and_shared_if_it_does_not(checkpoints, tmp_path, caplog):
    def head_is_embedding(folder):
        first, *_, last = resolved(tiny.config(folder)).graph(256).ops
        return last.stacks[0][0].weight is first.table

    same = tiny.write_checkpoint(
        tmp_path / "same", edit=lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]})
    )
    other = tiny.write_checkpoint(tmp_path / "other")
    for folder in (same, other):
        tiny.write_json(folder / "config.json", tiny.SETTINGS | {"tie_word_embeddings": True})
    assert head_is_embedding(same)
    assert "differs" not in caplog.text
    assert sample(other) == sample(checkpoints("plain"))
    assert "lm_head.weight differs" in caplog.text


SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (SHARD, lambda data: data[:-9], "truncated or damaged"),
        (SHARD, lambda data: b"", "truncated or damaged"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SHARD, None, "lacks the file"),
        (INDEX, lambda data: data.replace(b'"model-00002', b'"../model-00002'), "outside the checkpoint's folder"),
        ("config.json", lambda data: data[:20], "not valid JSON"),
        ("config.json", None, "has no"),
        ("tokenizer.json", lambda data: b"{}", "not a usable"),
        ("tokenizer.json", None, "has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_missing_file_is_named(name, damage, words, checkpoints, tmp_path):
    path = shutil.copytree(checkpoints("tied_f16_sharded"), tmp_path / "model") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(de.InputError, match=words) as refusal:
        sample(path.parent)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("model.source=./absent", "model.source"),
        ("model.source=random:2b", "model.source"),
        ("model.source='not a hub id'", "model.source"),
        ("model.revision=main", "model.revision"),
        ("sampling.logit_bias={277:1}", "sampling.logit_bias"),
        ("sampling.stop_token_ids=[277]", "sampling.stop_token_ids"),
    ],
)
def test_settings_that_contradict_the_checkpoint_are_refused(override, key, configure):
    with pytest.raises(de.ConfigError, match=key):
        de.Engine(configure(override))


@pytest.fixture
def fake_hub(checkpoints, tmp_path, monkeypatch):
    """A hub with one model, in front of a real cache. The list holds the files of each download."""
    downloads, repository = [], tmp_path / "cache" / "models--owner--tiny"

    def snapshot_download(name, *, revision, allow_patterns, local_files_only):
        if not local_files_only:
            if name != "owner/tiny":
                raise LocalEntryNotFoundError("no route to the hub")
            files = [path for path in checkpoints("tied_f16_sharded").iterdir() if path.name in allow_patterns]
            downloads.append({path.suffix for path in files})
            for folder in (repository / "snapshots" / COMMIT, repository / "refs"):
                folder.mkdir(parents=True, exist_ok=True)
            (repository / "refs" / "main").write_text(COMMIT)
            for path in files:
                shutil.copy(path, repository / "snapshots" / COMMIT)
            (absent := repository / ".no_exist" / COMMIT).mkdir(parents=True, exist_ok=True)
            for lacking in set(allow_patterns) - {path.name for path in files}:
                (absent / lacking).touch()
        return huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=tmp_path / "cache", local_files_only=True
        )

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    return downloads


def test_a_hub_revision_is_saved_as_a_commit_and_a_cached_model_needs_no_network(fake_hub, checkpoints):
    run = de.run(tiny.config("owner/tiny"))
    assert fake_hub == [{".json"}, {".safetensors"}]
    saved = de.load_config(run.dir / "config.yaml", ["output.dir=auto"])
    assert (saved.model.source, saved.model.revision) == ("owner/tiny", COMMIT)
    assert (
        de.run(saved).results
        == de.run(tiny.config("owner/tiny")).results
        == de.run(tiny.config(checkpoints("tied_f16_sharded"))).results
    )
    assert len(fake_hub) == 2
    decisions = json.loads((run.dir / "receipt.json").read_text())["decisions"]
    assert {each["key"]: each["value"] for each in decisions}["model.revision"] == COMMIT


def test_a_partly_cached_model_is_completed(fake_hub, tmp_path):
    whole = sample("owner/tiny", "task.chat=true")
    for name in (INDEX, "tokenizer_config.json"):
        (tmp_path / "cache" / "models--owner--tiny" / "snapshots" / COMMIT / name).unlink()
        assert sample("owner/tiny", "task.chat=true") == whole


def test_a_tied_model_may_store_its_matrix_as_the_head(checkpoints, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    folder = tiny.write_checkpoint(tmp_path / "model", dtype="F16", tie_word_embeddings=True, edit=rename)
    assert sample(folder) == sample(checkpoints("tied_f16_sharded"))


def test_an_unknown_rope_parameter_can_be_vouched_for(checkpoints, tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "model", rope_scaling=tiny.VARIANTS["yarn"]["rope_scaling"] | {"finetuned": True}
    )
    assert sample(folder, "model.ignore_settings=[finetuned]") == sample(checkpoints("yarn"))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("kv_cache.max_seq_len=4", "no room"),
        (intervening(entry("zero", layers=[9])), "layer 9 has no layer_out"),
        (probes(probe("router_logits")), "this model has no router_logits"),
    ],
    ids=["prompt", "intervention", "probe"],
)
def test_bad_input_is_refused_before_the_weights_are_downloaded(override, words, fake_hub):
    with pytest.raises(de.InputError, match=words):
        de.run(tiny.config("owner/tiny", override))
    assert fake_hub == [{".json"}]


def test_an_unreachable_hub_is_reported(fake_hub):
    with pytest.raises(de.InputError, match=r"owner/other .* could not be downloaded: no route"):
        de.Engine(tiny.config("owner/other"))


def test_random_weights_follow_the_seed_and_are_not_degenerate():
    def rows(seed, start, stop):
        setup = resolved(de.load_config(None, ["backend=numpy", "model.source=random:135m", f"seed={seed}"]))
        return setup.graph(256).ops[0].table.widened(start, stop)

    first = rows(0, 0, 2000)
    assert np.array_equal(first[1500:], rows(0, 1500, 2000))
    assert not np.array_equal(first, rows(1, 0, 2000))
    assert len(np.unique(first, axis=0)) == 2000
    assert first.std() == pytest.approx(0.02, rel=0.02)
