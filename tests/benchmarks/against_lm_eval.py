"""lm-evaluation-harness on `doppler serve` (local-completions), against its own Transformers backend in float32.

python -m tests.benchmarks.against_lm_eval [key=value ...]

It needs tests/oracle/requirements.txt and `lm_eval[api]`, and fails if a log-likelihood differs by 1e-2.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

import doppler_engine as de
from doppler_engine.bundled import CONF
from tests.support.serving import COMPLETIONS, serving_apart

TOLERANCE = 1e-2
PASSAGE = (CONF / "experiment" / "data" / "passage.txt").read_text(encoding="utf-8").strip()
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a city in the south of Spain"]),
    ("Bees make", ["honey", "wool", "glass bottles"]),
    ("Question: What is 2 + 3?\nAnswer:", ["5", "6", "twenty-three"]),
    ("Water freezes at", ["0 °C", "100 °C", "midnight"]),
    ("In Japanese, Tokyo is written", ["東京", "大阪", "🙂"]),
    # The likeliest token after these choices ends the text, and the harness discards the entry for that token.
    ("<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nWell,", ["yes.", "no.", "I hope that helps!"]),
    (f"{PASSAGE}\nThat was", ["a passage of prose.", "a recipe.", "a list of numbers."]),
]


def write_task(folder):
    records = ({"context": context, "choices": choices} for context, choices in QUESTIONS)
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "small.yaml").write_text(yaml.safe_dump(task))


def evaluate(folder, model, arguments, **options):
    """Each choice's log-likelihood and whether it is the greedy continuation, and the accuracy."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(model, arguments, ["small"], task_manager=tasks, bootstrap_iters=0, **options)
    samples = sorted(found["samples"]["small"], key=lambda sample: sample["doc_id"])
    return [pair for sample in samples for pair in sample["filtered_resps"]], found["results"]["small"]["acc,none"]


def main(overrides):
    source = de.load_config(None, overrides).model.source
    with tempfile.TemporaryDirectory() as scratch:
        write_task(folder := Path(scratch))
        with serving_apart(["kv_cache.dtype=f32", *overrides]) as server:
            [model] = server.openai.models.list()
            arguments = {"model": model.id, "tokenizer": source, "base_url": server.url + COMPLETIONS}
            ours, accuracy = evaluate(folder, "local-completions", arguments, batch_size=4)
        theirs, expected = evaluate(folder, "hf", {"pretrained": source, "dtype": "float32"}, device="cpu")
    gap = max(abs(own - other) for (own, _), (other, _) in zip(ours, theirs, strict=True))
    greedy = [[is_greedy for _, is_greedy in pairs] for pairs in (ours, theirs)]
    print(f"{len(ours)} log-likelihoods differ by at most {gap:.1e}; accuracy {accuracy:.3f} and {expected:.3f}")
    print(f"greedy continuations: {sum(greedy[0])} and {sum(greedy[1])}")
    assert gap < TOLERANCE
    assert (greedy[0], accuracy) == (greedy[1], expected)


if __name__ == "__main__":
    main(sys.argv[1:])
