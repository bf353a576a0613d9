"""Whole runs in arithmetic=bfloat16 keep every promise on one generation of cards."""

import hashlib
import json

import numpy as np
import pytest

import doppler_engine as de
from tests.engine.test_bit_identity import PROMPTS, SAMPLED, as_bytes
from tests.support import tiny, training
from tests.support.adapters import using, write_peft
from tests.support.families import FAMILIES

pytestmark = [pytest.mark.hardware, pytest.mark.usefixtures("card")]

BFLOAT16 = ["backend=cuda", "arithmetic=bfloat16"]
# A change here changes every user's results. After a release, it needs a new version of the arithmetic.
DIGESTS = {90: "ab41ec8f16a40e38"}


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """Its attention runs on tensor cores."""
    return tiny.write_checkpoint(tmp_path_factory.mktemp("wide"), head_dim=32)


def test_nothing_but_the_inputs_changes_a_bit(wide_heads, card):
    def results(*changes):
        return tiny.generate(tiny.config(wide_heads, *BFLOAT16, *SAMPLED, *changes), PROMPTS)

    plain = results()
    tree = ["speculative=draft", f"speculative.draft.source='{wide_heads}'", "speculative.tree_draft=true"]
    for changes in (
        ["scheduler.max_batch=1", "scheduler.prefill_chunk=5", "kv_cache.page_size=3", "backend.overlap_tokens=0"],
        [*tree, "speculative.max_rejection_retries=2"],
        ["diagnostics.finiteness_guard=true", "kv_cache=contiguous", "kv_cache.max_seq_len=256"],
    ):
        assert as_bytes(results(*changes)) == as_bytes(plain), changes
    digest = hashlib.sha256(json.dumps([[each.token_ids, each.logprobs] for each in plain]).encode()).hexdigest()[:16]
    assert digest == DIGESTS.get(card.architecture, digest)


@pytest.mark.parametrize("name", ["wide", "adapted", *FAMILIES])
def test_scoring_equals_generation_and_is_near_float32(name, checkpoints, wide_heads):
    folder = checkpoints(name) if name in FAMILIES else wide_heads if name == "wide" else checkpoints("plain")
    changes = [*SAMPLED, *([using(write_peft("a"))] if name == "adapted" else [])]
    with de.Engine(tiny.config(folder, *BFLOAT16, *changes)) as engine:
        samples = engine.generate(PROMPTS, stop_token_ids=[])
        scores = engine.score(texts := [each.prompt_token_ids + each.token_ids for each in samples])
    found = [each.logprobs[-12:] for each in scores]
    assert found == [each.logprobs for each in samples]
    with de.Engine(tiny.config(folder, *changes)) as engine:
        gaps = np.abs(np.subtract(found, [each.logprobs[-12:] for each in engine.score(texts)]))
    assert 0 < np.median(gaps) < 0.05


def test_training_repeats_and_follows_float32(wide_heads):
    def losses(*changes):
        config = training.config(wide_heads, "task.epochs=5", "task.optimizer.learning_rate=0.01", *changes)
        return [step.loss for step in de.run(config).results]

    found = losses(*BFLOAT16)
    assert found == losses(*BFLOAT16)
    assert found[-1] < found[0]
    np.testing.assert_allclose(found, losses(), rtol=0.02)


def test_a_run_names_its_generation_and_replays(wide_heads, card):
    run = de.run(tiny.config(wide_heads, "backend=auto", "arithmetic=bfloat16", *SAMPLED))
    record = json.loads((run.dir / "receipt.json").read_text())["arithmetic"]
    assert record["same_bits_on"] == f"NVIDIA cards of sm_{card.architecture}"
    assert str(de.replay(run.dir)).startswith("identical")
