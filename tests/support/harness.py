"""lm-evaluation-harness on its Transformers backend in float32, with its own tasks on local data.

As a command: python -m tests.support.harness FOLDER TASK BATCH_SIZE LIMIT, which writes FOLDER/TASK.json.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = {
    "arc_easy": "arc/arc_easy",
    "arc_challenge": "arc/arc_challenge",
    "winogrande": "winogrande/default",
    "truthfulqa_mc1": "truthfulqa/truthfulqa_mc1",
    "lambada_openai": "lambada/lambada_openai",
}


def write_task(folder, task, data, **changes):
    """The harness's own task, reading the data set in the folder `data`."""
    file = f"mmlu/default/{task}" if task.startswith("mmlu_") else _FILES.get(task, f"{task}/{task}")
    own = Path(find_spec("lm_eval").origin).parent / "tasks" / f"{file}.yaml"
    settings = {"include": str(own), "task": task, "dataset_path": str(data)}
    settings["dataset_kwargs"] = {"cache_dir": str(folder / "cache")}
    if task == "gsm8k":
        settings["fewshot_config"] = {"sampler": "first_n"}
    (folder / f"{task}.yaml").write_text(yaml.safe_dump(settings | changes))


def load_model(batch_size, **options):
    """AutoTokenizer would drop a part of this model's tokenizer.json."""
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    return HFLM(MODEL, tokenizer=tokenizer, dtype="float32", device="cpu", batch_size=batch_size, **options)


def evaluate(folder, task, model, **options):
    """Its figures, and for each question its requests and their responses."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=tasks, bootstrap_iters=0, **options)
    samples = [each for each in found["samples"][task] if each["filter"] != "strict-match"]
    keys = ("arguments", "resps", "filtered_resps", "acc", "exact_match")
    questions = [{key: each.get(key) for key in keys} for each in sorted(samples, key=lambda each: each["doc_id"])]
    return {"figures": found["results"][task], "questions": questions}


if __name__ == "__main__":
    folder, task, batch_size, limit = Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])
    (folder / f"{task}.json").write_text(json.dumps(evaluate(folder, task, load_model(batch_size), limit=limit)))
