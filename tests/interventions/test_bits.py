"""A sample with interventions depends on them, and on nothing else that it did not depend on before."""

import json
from typing import get_args

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.config.sections import StageName
from doppler_engine.engine.api import parts_of
from tests.engine.test_bit_identity import PROMPTS, SAMPLED, as_bytes
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.interventions import entry, every_op, intervening, write_vectors
from tests.support.marks import EXACT_IN_SOFTWARE, ON_GPU, hardware, thorough
from tests.support.probes import probe, stages_of

HIDDEN = {"plain": 72, "granitemoe": 48, "qwen3_5": 48, "lfm2": 48}
VECTOR = tiny.uniform(3, 72)
WRITABLE = ("attn_normed", "v_proj", "attn_out", "o_proj", "post_attn", "ffn_in", "ffn_act", "ffn_out", "layer_out")


def mixed(name, prompts=PROMPTS):
    """Records with all of the interventions, with none, and with some."""
    entries = every_op(HIDDEN[name])
    return [each | {"interventions": (entries, [], entries[2:5])[n % 3]} for n, each in enumerate(prompts)]


def plan_of(engine):
    return parts_of(engine)[0].plans[0]


@pytest.mark.parametrize("name", ["plain", thorough("qwen3_5"), thorough("granitemoe")])
def test_any_batch_a_warm_prefix_cache_and_speculation_give_the_same_bits(name, checkpoints):
    folder, records = checkpoints(name), mixed(name)
    with de.Engine(tiny.config(folder, *SAMPLED, "kv_cache.prefix_cache=false")) as engine:
        plain = as_bytes(engine.generate(PROMPTS))
        alone = as_bytes(engine.generate([each])[0] for each in records)
    assert [own == other for own, other in zip(alone, plain, strict=True)] == [n % 3 == 1 for n in range(len(plain))]
    with de.Engine(tiny.config(folder, *SAMPLED, "kv_cache.page_size=4", "scheduler.prefill_chunk=23")) as engine:
        assert as_bytes(engine.generate(records[::-1]))[::-1] == alone
        assert as_bytes(engine.generate(PROMPTS)) == plain
        before = parts_of(engine)[0].stats.cached_prompt_tokens
        assert as_bytes(engine.generate(records)) == alone
        assert parts_of(engine)[0].stats.cached_prompt_tokens > before
    drafting = ["speculative=draft", f"speculative.draft.source={folder}"]
    tree = ["speculative.tree_draft=true", "speculative.max_rejection_retries=2"] * (name != "qwen3_5")
    assert as_bytes(tiny.generate(tiny.config(folder, *SAMPLED, *drafting, *tree), records)) == alone


@pytest.mark.parametrize("positions", ["prompt", "generated", [-1], [-9, 13]])
def test_a_longer_prompt_takes_no_page_that_was_edited_otherwise(positions, configure):
    """A next turn holds the generated tokens as its prompt, and counts back from another end."""
    steer = {"interventions": [entry("add", positions=positions, source=VECTOR, scale=1)], "stop_token_ids": []}
    with de.Engine(configure("kv_cache.page_size=2")) as engine:
        [first] = engine.generate([tiny.token_prompt(10)], **steer)
        turn = [first.prompt_token_ids + first.token_ids]
        warm = engine.generate(turn, **steer), engine.generate(turn)
    with de.Engine(configure("kv_cache.prefix_cache=false")) as engine:
        assert warm == (engine.generate(turn, **steer), engine.generate(turn))


def test_tokens_before_the_first_edit_are_shared_whatever_the_edit(configure):
    with de.Engine(configure("kv_cache.page_size=1", "sampling.max_tokens=1")) as engine:
        for head in range(3):
            ablation = entry("zero", "attn_out", positions=[-2], dims={"heads": [head]})
            engine.generate([tiny.token_prompt(20)], interventions=[ablation])
        assert parts_of(engine)[0].stats.cached_prompt_tokens == 2 * 18


def test_scoring_a_steered_sample_gives_its_logprobs(configure):
    entries = [entry("add", positions=side, source=VECTOR, scale=n) for n, side in ((1, "prompt"), (-2, "generated"))]
    with de.Engine(configure("sampling.logit_bias={97: 30}", "sampling.max_tokens=5")) as engine:
        [sample] = engine.generate(["Why?"], interventions=entries)
        [score] = engine.score([{"context": "Why?", "continuation": sample.text}], interventions=entries)
    assert score.logprobs[-5:] == sample.logprobs


def assert_harmless_edits_change_nothing(config):
    prompt = PROMPTS[4]
    with de.Engine(config) as engine:
        [plain] = engine.generate([prompt], probes=[probe(stage) for stage in WRITABLE])
        own = [
            entry("replace", stage, None, source={n: plain.probes[f"{stage}.{n}"] for n in (0, 1)})
            for stage in WRITABLE
        ]
        idle = [entry("add", layers=None, source=VECTOR, scale=0), entry("scale", "ffn_act", None, scale=1)]
        assert engine.generate([prompt], interventions=own + idle) == [plain] == engine.generate([prompt])
        assert engine.generate([PROMPTS[3]], interventions=own) != engine.generate([PROMPTS[3]])


@pytest.mark.parametrize("backend", ["numpy", "blas", "wgpu"], indirect=True)
def test_replacing_values_by_themselves_and_adding_nothing_change_no_result(backend, configure):
    assert_harmless_edits_change_nothing(configure(backend, *SAMPLED))


def test_nor_do_they_in_int8(configure):
    assert_harmless_edits_change_nothing(configure("arithmetic=int8", "model.quantize=q8_0"))


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_every_stage_of_every_family_can_be_edited(name, checkpoints):
    stages = set(stages_of(checkpoints(name))) - {"attn_scores", "q_rope", "k_rope", "expert_ids", "expert_weights"}
    lists = [[], [entry("scale", each, None, scale=1) for each in stages]]
    lists += [[entry("scale", each, None, scale=-0.5)] for each in stages]
    config = tiny.config(checkpoints(name), "kernels=numpy", "sampling.max_tokens=1")
    plain, same, *others = (
        each.logprobs for each in tiny.generate(config, [{"prompt": "abc", "interventions": own} for own in lists])
    )
    assert same == plain
    assert plain not in others


@pytest.mark.parametrize("name", [thorough(name, when=name not in ("gemma4", "ministral3")) for name in FAMILIES])
def test_the_outline_that_entries_are_checked_against_has_the_models_stages(name, checkpoints):
    model = tiny.resolved(tiny.config(checkpoints(name)))
    outline, graph = model.outline(), model.graph(64)
    for stage in (stage for stage in graph.stages if stage.name in get_args(StageName)):
        ours, theirs = outline.stages[stage], graph.stages[stage]
        assert (vars(ours.value), ours.start, ours.width) == (vars(theirs.value), theirs.start, theirs.width)


def results_and_lens(config, name):
    lens = probe("layer_out", positions=[-1], save={"top_tokens": 2, "token": None})
    with de.Engine(config) as engine:
        results = engine.generate(mixed(name, PROMPTS[2:6]), probes=[lens], max_tokens=5)
    return [(each, json.dumps({key: array.tolist() for key, array in each.probes.items()})) for each in results]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("name", [thorough("plain"), *map(hardware, ["granitemoe", "qwen3_5", "lfm2"])])
def test_a_gpu_gives_the_cpus_bits(name, checkpoints, adapter):
    on_gpu = EXACT_IN_SOFTWARE if adapter.is_software else [ON_GPU]
    found, expected = (results_and_lens(tiny.config(checkpoints(name), *each), name) for each in (on_gpu, []))
    assert found == expected


def test_another_scale_vector_position_or_head_keeps_the_plan_and_none_adds_nothing(backend, configure):
    with de.Engine(configure(backend, "sampling.max_tokens=2")) as engine:
        plain = str(plan_of(engine))
        engine.generate(["a"], interventions=[])
        assert str(plan_of(engine)) == plain
        assert "intervene" not in plain.lower()
        first = engine.generate(["abc"], interventions=[entry("add", source=VECTOR, scale=1)])
        plan = plan_of(engine)
        assert str(plan).lower().count("intervene") == 1
        others = [
            entry("add", source=VECTOR, scale=2),
            entry("add", source=-VECTOR, scale=1),
            entry("add", source=VECTOR, scale=1, positions=[-1, 1]),
            entry("zero", dims=[3, 4]),
            entry("project_out", source=VECTOR),
        ]
        results = engine.generate([{"prompt": "abc", "interventions": [each]} for each in others])
        assert plan_of(engine) is plan
    assert len({each.logprobs[0] for each in first + results}) == 6


def test_a_call_a_record_and_a_config_give_the_same_bytes(configure):
    steer = entry("add", positions="generated", source=write_vectors(v=VECTOR), scale=0.7)
    [expected] = tiny.generate(configure(intervening(steer)), ["abc"])
    with de.Engine(configure(intervening(entry("zero")))) as engine:
        assert engine.generate(["abc"], interventions=[steer]) == [expected]
        assert engine.generate([{"prompt": "abc", "interventions": [steer | {"source": VECTOR}]}]) == [expected]
        assert "".join(engine.stream("abc", interventions=[steer | {"layers": np.arange(1)}])) == expected.text
        assert engine.generate(["abc"], interventions=[]) == tiny.generate(configure(), ["abc"]) != [expected]
