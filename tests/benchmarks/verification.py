"""What a step costs that checks drafted tokens, beside a plain step. Every step here gets a full draft.

python -m tests.benchmarks.verification model.source=random:8b
"""

import sys
from contextlib import closing
from unittest import mock

import doppler_engine as de
from doppler_engine.engine.speculation.drafters import Draft, NgramDrafter
from doppler_engine.experiments.run import get_ready
from doppler_engine.loading.model_cache import ModelCache

WAYS = {
    "plain": [],
    "plain, one step in flight": ["scheduler.run_ahead=1"],
    "3 drafted tokens": ["speculative=ngram", "speculative.num_draft_tokens=3"],
}


def propose(drafter, wanted):
    return {sequence: Draft([0] * count, []) for sequence, count in wanted.items()}


def step_seconds(models, overrides):
    ready = get_ready(models, de.load_config(None, ["task=bench", "scheduler.max_batch=1", *overrides]))
    list(ready.task.run(range(0), None))
    work = ready.task.metrics([])
    assert not work["accepted_tokens"], "a step must yield one token"
    return 1 / work["decode_tokens_per_second"]


def main(overrides):
    with closing(ModelCache()) as models, mock.patch.object(NgramDrafter, "propose", propose):
        times = {name: step_seconds(models, [*overrides, *changes]) for name, changes in WAYS.items()}
    for name, seconds in times.items():
        print(f"{name:<30}{1000 * seconds:>8.2f} ms{seconds / times['plain']:>8.2f} plain steps")


if __name__ == "__main__":
    main(sys.argv[1:])
