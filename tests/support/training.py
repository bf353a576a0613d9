"""Training on tiny checkpoints."""

import json
from pathlib import Path

import numpy as np

import doppler_engine as de
from doppler_engine.tasks.train.examples import batch_of
from tests.support import tiny

# A token is a byte, so these pass a sliding window and a tile of tokens, and end at no round number.
RECORDS = [
    {"text": "A long example, which spans more than two tiles of attention and one window."},
    {"prompt": "Two and two?", "completion": " Four."},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there."}]},
    {"text": "x"},
    {"prompt": "The capital of Peru is", "completion": " Lima, by the sea."},
]


def write_data(records=RECORDS, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def overrides(folder):
    if not Path("data.jsonl").exists():
        write_data()
    data = ["task.data=data.jsonl", "task.validation=null", "task.chat=false", "task.max_seq_len=128"]
    sizes = ["task.lora.rank=3", "task.lora.alpha=5.0", "task.batch_size=3", "task.loss_chunk=50"]
    return ["task=train", f"model.source='{folder}'", "backend=numpy", *data, *sizes]


def config(folder, *changes):
    return de.load_config(None, [*overrides(folder), *changes])


def gradients_at_random(task):
    """The first step's examples, parameters with a B that is not zero, and the losses and gradients there."""
    values, examples = tiny.uniform(1, task.parameters.count) * np.float32(0.1), task.schedule.examples(1)
    task.trainer.write("parameters", values)
    losses = task.trainer.losses(batch_of(examples), learns=True)
    return examples, values, losses, task.trainer.read("gradients")


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
