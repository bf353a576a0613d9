"""Experts that write one text together."""

import json

import numpy as np
import pytest

import doppler_engine as de
from tests.networks.test_merging import expected_logprobs
from tests.support import networks, tiny
from tests.support.adapters import using
from tests.support.marks import hardware, thorough
from tests.support.networks import adapted, ensemble, expert, lone, model, network, without_trace

MERGES = ("weighted", "geometric", "max", "mixture", "agreement")
PROMPTS = ["one", "a second prompt, which is longer than a page or two", "and a third"]
SAMPLED = (
    "sampling.temperature=0.9",
    "sampling.top_k=40",
    "sampling.top_p=0.95",
    "sampling.repetition_penalty=1.3",
    "sampling.frequency_penalty=0.2",
    "sampling.logit_bias={65:1.5}",
    "sampling.top_logprobs=2",
    f"sampling.stop_token_ids={list(range(0, 256, 8))}",
    "task.samples=2",
)


@pytest.mark.parametrize(
    ("backend_name", "merge", "settings"),
    [
        ("numpy", "weighted", ()),
        *(("numpy", merge, SAMPLED) for merge in MERGES),
        thorough("wgpu", "mixture", SAMPLED),
        hardware("wgpu", "weighted", ()),
        *(hardware("wgpu", merge, SAMPLED) for merge in MERGES if merge != "mixture"),
    ],
)
def test_an_ensemble_of_one_is_plain_generation(backend_name, merge, settings, lines, request):
    if backend_name == "wgpu":
        request.getfixturevalue("adapter")
    settings = (*settings, f"backend={backend_name}")
    plain = lines("generate", PROMPTS, *settings)
    task = {"experts": [expert("a")], "ensembles": [ensemble("e", "a", merge)], "network": lone("e")}
    assert list(map(without_trace, lines("network", PROMPTS, *settings, **task))) == list(map(vars, plain))
    if SAMPLED[0] in settings:
        assert {line.finish_reason for line in plain} == {"stop", "length"}


@pytest.mark.parametrize("family", ["lfm2", "gemma3"])
def test_so_it_is_with_recurrent_state_and_with_windows(family, checkpoints):
    """Two equal members share their prompt's pages and snapshot, and half of a logit is exact."""
    folder, task = checkpoints(family), {"experts": [expert("a")], "ensembles": [ensemble("e", "aa")]}
    together, metrics = networks.outcome(networks.config(folder, "network", PROMPTS, **task, network=lone("e")))
    plain, _ = networks.outcome(networks.config(folder, "generate", PROMPTS))
    assert list(map(without_trace, together)) == list(map(vars, plain))
    assert metrics["cached_prompt_tokens"] >= 48


@pytest.fixture
def trio(loras, checkpoints):
    """A system prompt, an adapter, and another model."""
    return [expert("a", system="Be brief."), adapted("b", loras[0]), expert("c", model=model(checkpoints("yarn")))]


def test_merged_logprobs_follow_from_each_members_own(trio, lines, loras, checkpoints):
    weights = {"weighted": [1, 2, 5], "geometric": [3, 0, 1], "mixture": [1, 2, 5]}
    ensembles = [ensemble(merge, "abc", merge, temperature=0.8, weights=weights.get(merge)) for merge in MERGES]
    everything = ("kv_cache.dtype=f32", "sampling.stop_token_ids=[]")
    mesh = network("mesh", MERGES, combiner="voting")
    [line] = lines(
        "network", ["Why?"], *everything, "sampling.max_tokens=3", experts=trio, ensembles=ensembles, network=mesh
    )
    outputs = [trace["output"] for trace in line.nodes]

    def own_logits(prompt, folder, *overrides):
        """[merge, token, vocabulary]"""
        records = [{"token_ids": [tiny.BOS, *prompt, *each["token_ids"][:n]]} for each in outputs for n in range(3)]
        config = tiny.config(folder, *everything, *overrides, "sampling.max_tokens=1", "sampling.top_logprobs=1")
        with de.Engine(config) as engine:
            plan, rows = engine._core.plans[0], []
            for record in records:
                engine.generate([record])
                rows.append(plan.read_logits()[0].copy())
        return np.reshape(rows, (len(MERGES), 3, -1))

    logits = np.stack(
        [
            own_logits(b"Be brief.\n\nWhy?", checkpoints("plain")),
            own_logits(b"Why?", checkpoints("plain"), using(loras[0])),
            own_logits(b"Why?", checkpoints("yarn")),
        ],
        axis=2,
    )
    for merge, output, own in zip(MERGES, outputs, logits, strict=True):
        for place, rows in enumerate(own):
            shares = weights.get(merge, [1, 1, 1])
            if merge == "agreement":
                shares = agreement_weights(rows, output["agreements"][place])
            strategy = merge if merge in ("max", "mixture") else "weighted"
            expected = expected_logprobs(rows, strategy, shares, 0.8, tiny.VOCABULARY)
            assert output["token_ids"][place] == expected.argmax()
            assert output["logprobs"][place] == pytest.approx(expected.max(), abs=1e-4)
    assert [output["agreements"] is None for output in outputs] == [True] * 4 + [False]


def agreement_weights(rows, reported):
    probabilities = np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))
    listed = np.where(probabilities >= np.sort(probabilities)[:, -3:-2], probabilities, 0)
    agreed = np.argmax(10 * (listed > 0).sum(axis=0) + listed.sum(axis=0))
    weights = np.maximum(listed[:, agreed], 1e-4)
    expected = pytest.approx(weights / weights.sum(), abs=1e-4)
    assert reported == {"token_id": agreed, "agreement": (listed[:, agreed] > 0).mean(), "weights": expected}
    return weights


@pytest.mark.parametrize("backend_name", ["numpy", hardware("wgpu")])
def test_no_bit_depends_on_the_batch_or_the_cache(backend_name, trio, lines):
    task = {
        "experts": trio,
        "ensembles": [ensemble("e", "abc", "agreement"), ensemble("f", "cb", "mixture")],
        "network": network("dag", "aefb", ["ae", "af", "eb", "fb"]),
    }
    settings = (f"backend={backend_name}", "sampling.temperature=0.8", "kv_cache.max_seq_len=128")
    roomy = lines("network", PROMPTS, *settings, **task)
    for tight in (
        ("scheduler.max_batch=3", "scheduler.prefill_chunk=7", "kv_cache=contiguous"),
        ("kv_cache.num_pages=16", "kv_cache.page_size=8", "diagnostics.finiteness_guard=true"),
    ):
        assert lines("network", PROMPTS, *settings, *tight, **task) == roomy


@pytest.mark.hardware
def test_the_backends_agree_on_a_routed_network_of_ensembles(adapter, trio, lines):
    task = {
        "experts": trio,
        "ensembles": [ensemble(merge, "abc", merge, embedding=merge) for merge in MERGES],
        "router": {"vectors": "hidden", "top_k": 4},
        "network": network("mesh", MERGES, combiner="voting"),
    }
    for mode, records in (("generate", PROMPTS), ("score", [{"context": "Why?", "continuation": " Because."}])):
        both = [
            lines("network", records, "kv_cache.dtype=f32", f"backend={name}", mode=mode, **task)
            for name in ("numpy", "wgpu")
        ]
        pairs = [pair for cpu, gpu in zip(*both, strict=True) for pair in zip(cpu.nodes, gpu.nodes, strict=True)]
        for cpu, gpu in pairs:
            assert (gpu["status"], gpu["similarity"]) == (cpu["status"], pytest.approx(cpu["similarity"], abs=1e-4))
            if ours := cpu["output"] or cpu["score"]:
                theirs = gpu["output"] or gpu["score"]
                assert theirs.get("token_ids") == ours.get("token_ids")
                assert theirs["logprobs"] == pytest.approx(ours["logprobs"], abs=2e-3)


def test_heads_may_differ_in_their_padding_but_tokenizers_not_at_all(build, tmp_path):
    def pair(folder, *overrides):
        experts = [expert("a"), expert("b", model=model(folder))]
        return build(
            "network", PROMPTS, *overrides, experts=experts, ensembles=[ensemble("e", "ab", "max")], network=lone("e")
        )

    narrow = tiny.write_checkpoint(tmp_path / "narrow", vocab_size=259)
    written, _ = networks.outcome(pair(narrow, "sampling.temperature=100", "sampling.max_tokens=30"))
    assert 240 < max(token for line in written for token in line.token_ids) < 259
    with pytest.raises(de.ConfigError, match="token 270 is outside"):
        networks.outcome(pair(narrow, "sampling.logit_bias={270:1}"))
    swapped = tiny.byte_tokenizer()
    swapped["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (narrow / "tokenizer.json").write_text(json.dumps(swapped))
    with pytest.raises(de.ConfigError, match="same tokenizer, but token 97 is 'a' to a, and 'b' to b"):
        networks.outcome(pair(narrow))


def test_it_ends_where_its_longest_member_fills_the_context(lines):
    task = {
        "experts": [expert("a"), expert("b", system="x" * 24)],
        "ensembles": [ensemble("e", "ab")],
        "network": lone("e"),
    }
    [line] = lines("network", ["hi"], "kv_cache.max_seq_len=32", **task)
    assert (len(line.token_ids), line.finish_reason) == (32 - 29, "length")
    with pytest.raises(de.RunError, match=r"cannot be in the cache together; raise kv_cache\.num_pages"):
        lines("network", ["hi"], "kv_cache.max_seq_len=32", "kv_cache.num_pages=2", **task)


def test_a_member_whose_logits_are_not_finite_is_named(lines, tmp_path):
    broken = tiny.write_checkpoint(tmp_path / "nan", edit=lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    task = {"experts": [expert("a"), expert("b", model=model(broken))], "ensembles": [ensemble("e", "ab")]}
    with pytest.raises(de.RunError, match="in member 1 of its ensemble: the logits are NaN"):
        lines("network", ["hi"], **task, network=lone("e"))
