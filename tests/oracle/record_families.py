"""Records families.json from Transformers in float32: python -m tests.oracle.record_families"""

import json
import tempfile
from copy import deepcopy
from pathlib import Path

from tests.oracle.record import greedy, load_model
from tests.support import tiny
from tests.support.families import FAMILIES, RECORDED, WINDOW, WRAPPED, write_family

# Around the window, and longer than a page, a prefill chunk, a tile and a split of the keys.
PROMPT_LENGTHS = (1, WINDOW - 1, WINDOW, WINDOW + 1, 150)
NEW_TOKENS = 6


def auto_class(name):
    import transformers

    return transformers.AutoModelForImageTextToText if name in WRAPPED else transformers.AutoModelForCausalLM


def as_saved(name, folder):
    """The config.json and the tensors' shapes that Transformers writes for this model."""
    from safetensors.torch import load_file
    from transformers import AutoConfig

    settings = deepcopy(FAMILIES[name])
    quantization = settings.pop("quantization_config", None)
    auto_class(name).from_config(AutoConfig.for_model(**settings)).save_pretrained(folder)
    shapes = {tensor: list(values.shape) for tensor, values in load_file(folder / "model.safetensors").items()}
    for tensor in [tensor for tensor in shapes if quantization and tensor.endswith("_proj")]:
        experts, inputs, outputs = shapes.pop(tensor)
        scales = [experts, outputs, inputs // 32]
        shapes |= {f"{tensor}_scales": scales, f"{tensor}_blocks": [*scales, 16]}
    saved = json.loads((folder / "config.json").read_text())
    del saved["transformers_version"]
    return saved, dict(sorted(shapes.items()))


def load_family(folder, name):
    model, loading = load_model(folder, auto_class(name), output_loading_info=True)
    assert not any(loading.values()), loading
    return model.float()


def record_family(name, folder):
    saved, shapes = as_saved(name, folder / "saved")
    model = load_family(write_family(folder / "seeded", name, shapes), name)
    samples = [greedy(model, tiny.token_prompt(length)["token_ids"], NEW_TOKENS) for length in PROMPT_LENGTHS]
    return {"saved_config": saved, "shapes": shapes, "samples": samples}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f' "{name}": {json.dumps(record_family(name, Path(scratch, name)))}' for name in FAMILIES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
