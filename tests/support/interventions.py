"""Interventions as overrides and as the arguments of a call."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from tests.support import tiny


def entry(op, stage="layer_out", layers=(0,), **changes):
    return {"op": op, "stage": stage, "layers": layers and list(layers), "positions": None, "dims": None} | changes


def override(key, value):
    """In Hydra's grammar, whose keys have no quotes."""
    text = json.dumps(value)
    for name in set(_keys(value)):
        text = text.replace(f'"{name}":', f"{name}:")
    return f"{key}={text}"


def _keys(node):
    yield from node if isinstance(node, dict) else ()
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _keys(child)


def intervening(*entries):
    return override("interventions", list(entries))


def write_vectors(name="vector.safetensors", **tensors):
    save_file(tensors, name)
    return str(Path(name).absolute())


def every_op(hidden):
    """Each op and each kind of position, with several at one value."""
    vectors = tiny.uniform(7, 4, hidden)
    return [
        entry("add", positions="prompt", source=vectors[0], scale=0.7),
        entry("project_out", source=vectors[1]),
        entry("project_out", "attn_input", [1], positions="generated", source=vectors[3]),
        entry("scale", "ffn_act", None, positions="generated", dims=[1, 5, 17], scale=-2.5),
        entry("zero", "attn_out", [1], positions=[0, -1], dims={"heads": [1]}),
        entry("replace", "o_proj", [1], positions=[-2, 18], dims=[3, 2], source=vectors[2, :2]),
        entry("scale", "final_norm", None, positions=[-1], scale=0.5),
    ]
