"""Prefill of 32 prompts that share their first 1,000 tokens, with the prefix cache and without.

python -m tests.benchmarks.prefix_cache [key=value ...]
"""

import sys
import time

import doppler_engine as de
from tests.support.tiny import token_prompt

PROMPTS, SHARED, OWN = 32, 1000, 24


def seconds(overrides):
    start = token_prompt(SHARED)["token_ids"]
    prompts = [{"token_ids": start + token_prompt(OWN, seed)["token_ids"]} for seed in range(PROMPTS)]
    with de.Engine(de.load_config(None, ["sampling.max_tokens=1", *overrides])) as engine:
        engine.generate([token_prompt(512)])  # a warm-up that shares nothing with them
        started = time.perf_counter()
        results = engine.generate(prompts)
        return time.perf_counter() - started, results


def main(overrides):
    (cold, expected), (warm, found) = (seconds([*overrides, f"kv_cache.prefix_cache={on}"]) for on in ("false", "true"))
    assert found == expected
    print(f"without the prefix cache {cold:.2f} s; with it {warm:.2f} s; {cold / warm:.1f} times as fast")


if __name__ == "__main__":
    main(sys.argv[1:])
