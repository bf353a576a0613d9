"""Pairs of sweeps start together on one folder, from two processes. One must win whole, and the other change nothing.

python -m tests.benchmarks.racing_sweeps [PAIRS]
"""

import multiprocessing
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import doppler_engine as de
from tests.support import tiny

SEEDS = ((1, 2), (3, 4))


def race(side, root, pairs, barrier, outcomes):
    settings = [*tiny.overrides(root / "model"), "backend.threads=1", "kernels=numpy", "sampling.max_tokens=2"]
    settings.append("sampling.temperature=1")
    for pair in range(pairs):
        barrier.wait()
        try:
            de.sweep(None, [*settings, "seed={},{}".format(*SEEDS[side]), f"output.dir='{root / str(pair)}'"])
            outcomes.put((pair, side, None))
        except Exception as error:
            outcomes.put((pair, side, str(error)))


def main(pairs):
    context = multiprocessing.get_context("spawn")
    barrier, outcomes, wins = context.Barrier(2), context.Queue(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        (model := (root := Path(folder)) / "model").mkdir()
        tiny.write_checkpoint(model)
        racers = [context.Process(target=race, args=(side, root, pairs, barrier, outcomes)) for side in (0, 1)]
        for racer in racers:
            racer.start()
        errors = {(pair, side): error for pair, side, error in (outcomes.get() for _ in range(2 * pairs))}
        for racer in racers:
            racer.join()
        for pair in range(pairs):
            [winner] = (side for side in (0, 1) if errors[pair, side] is None)
            assert re.search("in use|still running", refusal := errors[pair, 1 - winner]), refusal
            labels = tuple(row["seed"] for row in de.load(root / str(pair)).rows())
            seeds = tuple(de.load(root / str(pair) / job).config.seed for job in "01")
            assert labels == seeds == SEEDS[winner]
            wins[winner] += 1
    print(f"{pairs} pairs each had one whole winner: the first {wins[0]} times, and the second {wins[1]}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
