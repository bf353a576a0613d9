"""Reading PEFT folders and Doppler manifests. What cannot be applied as it was meant is refused by name."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.artifacts import hub
from doppler_engine.artifacts.adapters.sources import open_adapter
from tests.support import tiny
from tests.support.adapters import ALL, matrices, using, write_peft
from tests.support.families import FAMILIES

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def outputs(configure):
    return lambda *sources: tiny.generate(configure(using(*sources)), ["Hello"])


def renamed(old, new):
    def edit(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return edit


def test_scales_follow_rslora_and_the_patterns_that_match_from_a_dot_on():
    def scales(**settings):
        updates = open_adapter(str(write_peft("a", rank=16, lora_alpha=32, **settings))).updates
        return [updates[f"layers.{layer}.self_attn.{name}_proj"].scale for layer, name in ("0q", "1q", "0v")]

    assert scales() == [2, 2, 2]
    assert scales(init_lora_weights="mica") == scales(init_lora_weights="nora") == [2, 2, 2]
    assert scales(use_rslora=True) == [8, 8, 8]
    assert scales(alpha_pattern={"_proj": 1, r"1\.self_attn.q_proj": 8, "q_proj": 64}) == [4, 0.5, 2]


def test_the_prefix_of_a_multimodal_model_makes_no_difference(outputs):
    wrapped = write_peft("b", edit=renamed("model.layers", "model.language_model.layers"))
    assert outputs(wrapped) == outputs(write_peft("a")) != outputs()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"from_the_future": 3}, "from_the_future=3"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"r": 8}, r"rank 8 needs A as \[8, inputs\]"),
        ({"r": "4"}, "r must be an integer"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"target_modules": "((q{999}){999}){999}"}, "repeats written out"),
        ({"target_modules": ["q_proj"]}, "k_proj, which its target_modules leave out"),
        ({"edit": lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight")}, "q_proj lacks its matrix lora_B"),
        ({"edit": lambda tensors: tensors.update({f"{QUERY}.lora_B.bias": np.ones(72)})}, "lora_B.bias is not"),
        ({"edit": lambda tensors: tensors[f"{QUERY}.lora_A.weight"].fill(np.nan)}, "q_proj holds NaN"),
        ({"edit": dict.clear}, "holds no tensors"),
        ({"edit": renamed("layers.1", "layers.2")}, "adapts model.layers.2.* not among"),
        ({"edit": renamed("model.layers", "vision_tower.layers")}, "adapts vision_tower"),
        ({"model": tiny.SETTINGS | {"intermediate_size": 64}}, "another model.*gate_proj has 72 inputs and 64 outputs"),
    ],
)
def test_a_peft_folder_that_we_cannot_apply_is_refused_by_name(changes, message, outputs):
    with pytest.raises(de.InputError, match=f"adapter .*mine: .*{message}"):
        outputs(write_peft("mine", **changes))


def test_missing_and_pickled_adapters_are_refused(outputs):
    with pytest.raises(de.InputError, match="nowhere: it does not exist"):
        outputs("./nowhere")
    (write_peft("run/adapter") / "adapter_model.safetensors").rename("run/adapter/adapter_model.bin")
    with pytest.raises(de.InputError, match="never pickles"):
        outputs("run/adapter")
    with pytest.raises(de.InputError, match="give its folder adapter"):
        outputs("run")


def test_an_adapter_of_another_base_gets_a_warning(outputs, caplog):
    outputs(write_peft("a", base_model_name_or_path="someone/Other-1B"))
    assert "was made for someone/Other-1B" in caplog.text


def test_a_hub_id_is_saved_with_its_commit(configure, monkeypatch):
    commit, asked = "c" * 40, []
    snapshot = write_peft(Path("snapshots", commit))
    monkeypatch.setattr(hub, "fetch", lambda repository, revision, names: asked.append(revision) or snapshot)
    run = de.run(configure(using("someone/tuned")))
    saved = de.load_config(run.dir / "config.yaml")
    assert saved.adapters[0].source == f"someone/tuned@{commit}"
    with de.Engine(saved) as engine:
        assert engine.adapters == ["someone/tuned"]
    assert asked == ["main", commit]


def doppler_tensors():
    return {
        f"layer.{module.split('.')[2]}.{module.rpartition('.')[2]}.lora_{half}": matrix
        for module, both in matrices().items()
        for half, matrix in zip("ab", both, strict=True)
    }


def write_manifest(arrays, form="base64", **changes):
    manifest = {"id": "tuned", "name": "Tuned", "baseModel": "plain", "rank": 4, "alpha": 8, "targetModules": list(ALL)}
    Path("m").mkdir(exist_ok=True)
    if form == "file":
        tiny.write_safetensors(weights := Path("m/weights.safetensors"), arrays, "F32")
        manifest |= {"weightsPath": weights.name, "checksum": hashlib.sha256(weights.read_bytes()).hexdigest()}
    else:
        manifest["checksum"] = hashlib.sha256(b"".join(values.tobytes() for values in arrays.values())).hexdigest()
        manifest["tensors"] = [
            {"name": name, "shape": values.shape}
            | {form: base64.b64encode(values.tobytes()).decode() if form == "base64" else values.ravel().tolist()}
            for name, values in arrays.items()
        ]
    tiny.write_json(Path("m/manifest.json"), manifest | changes)
    return "m/manifest.json"


@pytest.mark.parametrize("form", ["base64", "data", "file"])
def test_a_doppler_manifest_equals_the_peft_folder_with_its_matrices(form, outputs):
    assert outputs(write_manifest(doppler_tensors(), form)) == outputs("m") == outputs(write_peft("a"))


def test_a_joined_gate_and_up_update_is_split(outputs):
    given = doppler_tensors()
    a, gate, up = (given[f"layer.1.{name}"] for name in ("gate_proj.lora_a", "gate_proj.lora_b", "up_proj.lora_b"))
    joined = {"Layers.1.GateUp.LORA_A": a, "layers.1.gateup.lora_b": np.concatenate([gate, up])}
    shutil.copy(write_manifest(joined, targetModules=["gate_up_proj"]), "joined.json")
    apart = {"layer.1.gate.lora_a": a, "layer.1.up.lora_a": a, "layer.1.gate.lora_b": gate, "layer.1.up.lora_b": up}
    assert outputs("joined.json") == outputs(write_manifest(apart, targetModules=["gate_proj", "up_proj"])) != outputs()


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("file", {"checksum": "0" * 64}, "weights.safetensors has the checksum"),
        ("data", {"checksum": "0" * 64}, "inline data has the checksum"),
        ("file", {"weightsPath": "../weights.safetensors"}, "outside"),
        ("file", {"weightsFormat": "npz"}, "weightsFormat is npz"),
        ("file", {"weightsSize": 5}, "weightsSize is 5"),
        ("file", {"targetModules": ["q_proj"]}, "k_proj, which targetModules leaves out"),
        ("file", {"rank": 0}, "rank must be"),
        ("data", {"tensors": [{"name": "x", "shape": [1, 1], "url": "weights.bin"}]}, "url are not followed"),
        ("data", {"tensors": [{"name": "x", "shape": [2, 2], "data": [1]}]}, "1 numbers, but the shape"),
    ],
)
def test_a_faulty_manifest_is_refused(form, changes, message, outputs):
    with pytest.raises(de.InputError, match=message):
        outputs(write_manifest(doppler_tensors(), form, **changes))


def test_matrices_the_other_way_round_are_refused(outputs):
    with pytest.raises(de.InputError, match=r"needs A as \[4, inputs\]"):
        outputs(write_manifest({name: values.T.copy() for name, values in doppler_tensors().items()}))


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_another_chat_template_in_an_adapter_gets_one_warning(name, configure, caplog):
    def warnings(source, *changes):
        folder = write_peft("tuned")
        (folder / name).write_text(source if name.endswith("jinja") else json.dumps({"chat_template": source}))
        caplog.clear()
        with de.Engine(configure("task.chat=true", "sampling.max_tokens=1", *changes)) as engine:
            engine.load_adapter(folder, 1.0)
            engine.generate(["a", "b"])
        return [str(folder / name) in message for message in caplog.messages if "chat template" in message]

    own = "{{ messages[0].content }}"
    Path("chosen.jinja").write_text(tiny.CHAT_TEMPLATE)
    assert warnings(own) == [True]
    assert warnings(tiny.CHAT_TEMPLATE + "\n") == warnings(own, "task.chat=false") == []
    assert warnings(own, "model.chat_template=chosen.jinja") == []


def test_matrices_for_a_vision_tower_are_passed_over(checkpoints):
    def write(name, **modules):
        def fill(tensors):
            tensors.clear()
            for module, (outputs, inputs) in modules.items():
                tensors[f"base_model.model.{module}.lora_A.weight"] = tiny.uniform([0], 4, inputs)
                tensors[f"base_model.model.{module}.lora_B.weight"] = tiny.uniform([1], outputs, 4)

        return using(write_peft(name, edit=fill))

    def sample(*overrides):
        return tiny.generate(tiny.config(checkpoints("gemma3_multimodal"), *overrides), ["Hello"])

    sizes = FAMILIES["gemma3"]
    text = {"model.language_model.layers.0.mlp.up_proj": (sizes["intermediate_size"], sizes["hidden_size"])}
    vision = {"model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj": (8, 8)}
    assert sample(write("both", **text, **vision)) == sample(write("text", **text)) != sample()
    with pytest.raises(de.InputError, match="only parts that text never reaches"):
        sample(write("vision", **vision))
