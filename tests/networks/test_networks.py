"""Topologies, routing and combiners. Every node is held to a plain run of its expert."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from tests.support import networks, tiny
from tests.support.adapters import using
from tests.support.conversations import thinking
from tests.support.networks import (
    adapted,
    ensemble,
    expert,
    lone,
    model,
    network,
    node,
    traces,
    without_trace,
)

CHOICES = [
    {"context": "Bees make", "choices": [" honey", " milk", " wool"], "answer": 0},
    {"context": "Ice is ", "choices": ["hot", "cold"], "answer": 1},
]


def saying(letter, **fields):
    """An expert that only ever writes this letter."""
    return expert(letter, sampling={"logit_bias": {str(ord(letter)): 100.0}, "max_tokens": 1}, **fields)


LETTERS = [saying(letter) for letter in "abcde"]


def statuses(line):
    return [trace["status"] for trace in line.nodes]


def test_each_node_equals_a_plain_run_of_its_expert(build, lines, loras, checkpoints):
    """All share a long prompt, which only those with the same model and adapters may find in the cache."""
    prompt, base = "A prompt that fills more than two pages of the cache.", using(loras[1])
    experts = [
        expert("plain"),
        adapted("lora", loras[0], 0.5),
        expert("other", model=model(checkpoints("yarn"))),
        expert("bare", model=model(checkpoints("plain")), sampling={"top_k": 5, "max_tokens": 3}),
    ]
    nodes = ["plain", node("twin", "plain"), node("hot", "plain", temperature=2.0), "lora", "other", "bare"]
    settings = ("sampling.temperature=0.7", "seed=5")
    mesh = network("mesh", nodes, combiner="voting")
    [line], metrics = networks.outcome(build("network", [prompt], *settings, base, experts=experts, network=mesh))
    alone = {
        "twin": [base],
        "hot": [base, "sampling.temperature=2.0"],
        "lora": [using(loras[1], (loras[0], 0.5))],
        "other": [f"model.source='{checkpoints('yarn')}'"],
        "bare": ["sampling.top_k=5", "sampling.max_tokens=3"],
    }
    outputs = {name: trace["output"] for name, trace in traces(line).items()}
    for name, overrides in alone.items():
        [plain] = lines("generate", [{"prompt": prompt, "stream": outputs[name]["stream"]}], *settings, *overrides)
        assert (outputs[name]["token_ids"], outputs[name]["logprobs"]) == (plain.token_ids, plain.logprobs)
    assert outputs["plain"]["token_ids"] != outputs["twin"]["token_ids"]
    assert metrics["cached_prompt_tokens"] == 2 * 48
    assert not find_faults(vars(line), "network_result.json")


def test_a_nodes_noise_follows_from_its_id_and_not_its_place(lines):
    def outputs(names):
        mesh = network("mesh", [node(name, "a") for name in names], combiner="voting")
        found = lines(
            "network", ["hi"], "sampling.temperature=1.0", "task.samples=2", experts=[expert("a")], network=mesh
        )
        return [traces(line)["x"]["output"] for line in found]

    first, second = outputs("xy")
    assert first["token_ids"] != second["token_ids"]
    assert outputs("zyx") == [first, second]


def test_the_independent_nodes_of_all_records_share_their_steps(build, monkeypatch):
    from doppler_engine.backends.cpu.backend import CpuPlan

    rows, submit = [], CpuPlan.submit
    monkeypatch.setattr(CpuPlan, "submit", lambda plan, step: (rows.append(len(step.outputs)), submit(plan, step)))
    experts = [expert(name, system=name) for name in "abc"]
    dag = network("dag", "abc", ["ac", "bc"])
    networks.outcome(build("network", ["x", "y", "z"], "sampling.max_tokens=2", experts=experts, network=dag))
    assert rows == [6, 6, 3, 3]


def test_a_chain_feeds_each_stage_and_answers_with_its_last(lines):
    experts = [*LETTERS[:2], saying("c", system="S", template="{prompt}|{input}|{other}")]
    [line] = lines("network", ["{input}"], experts=experts, network=network("chain", "abc"))
    assert [trace["output"]["prompt"] for trace in line.nodes] == ["{input}", "a", "S\n\n{input}|b|{other}"]
    assert (line.text, line.node) == ("c", "c")
    equal = network("chain", [node(name, weight=1.0) for name in "abc"], combiner="weighted")
    assert lines("network", ["hi"], experts=LETTERS, network=equal)[0].text == "c"
    polled = network("chain", ["a", node("again", "a"), "b"], combiner="voting")
    assert lines("network", ["hi"], experts=LETTERS, network=polled)[0].node == "again"


def test_a_join_waits_for_its_deepest_parent_and_every_root_runs(lines):
    dag = network("dag", "dcbae", [("a", "d", 0.2), "ab", "bc", ("c", "d", 0.5), ("e", "d", 0.9)])
    [line] = lines("network", ["hi"], experts=LETTERS, network=dag)
    assert (line.prompt, line.text, traces(line)["d"]["parents"]) == ("e\n\nc\n\na", "d", ["e", "c", "a"])


def test_depth_and_branching_prune_a_tree_and_weights_stay_with_their_nodes(lines):
    def run(**limits):
        nodes = [node(name, weight=weight) for name, weight in zip("abcde", (9, 9, 1, 3, 5), strict=True)]
        edges = [("a", "b", 0.1), ("a", "c", 1.0), ("a", "d", 0.5), "be"]
        [line] = lines(
            "network", ["hi"], experts=LETTERS, network=network("tree", nodes, edges, combiner="weighted", **limits)
        )
        return line.text, statuses(line), [trace["vote"] for trace in line.nodes]

    assert run() == ("e", ["ran"] * 5, [None, None, 1, 1.5, 5])
    assert run(depth=2) == ("d", ["ran"] * 4 + ["depth"], [None, 0.9, 1, 1.5, None])
    assert run(branching=2) == ("d", ["ran", "branching", "ran", "ran", "unreached"], [None, None, 1, 1.5, None])


def test_a_conversation_keeps_its_turns_and_takes_the_experts_system_message(lines):
    turns = [("system", "old"), ("user", "1"), ("assistant", "2"), ("user", "3")]
    record = {"messages": [{"role": role, "content": text} for role, text in turns]}
    experts = [saying("a"), saying("b", system="new")]
    talk, bare = lines("network", [record, "3"], chat=True, experts=experts, network=network("chain", "ab"))
    rendered = "<s><|turn|>system: {}\n<|turn|>user: 1\n<|turn|>assistant: 2\n<|turn|>user: {}\n<|turn|>assistant:"
    assert [trace["output"]["prompt"] for trace in talk.nodes] == [
        rendered.format("old", 3),
        rendered.format("new", "a"),
    ]
    assert bare.prompt == "<s><|turn|>system: new\n<|turn|>user: a\n<|turn|>assistant:"


def test_each_expert_continues_an_answer_that_was_begun(lines):
    record = {"messages": [{"role": "user", "content": "Pick"}, {"role": "assistant", "content": "I pick"}]}
    [line] = lines("network", [record], experts=[saying("a"), saying("b")], network=network("chain", "ab"))
    prompts = [trace["output"]["prompt"] for trace in line.nodes]
    assert prompts == [f"<s><|turn|>user: {given}\n<|turn|>assistant: I pick" for given in ("Pick", "a")]


def test_given_vectors_choose_among_those_that_have_one(lines):
    experts = [saying("a", embedding=[1, 0]), saying("b", embedding=[3, 4]), saying("c")]
    records = [{"prompt": "hi", "metadata": {"embedding": vector}} for vector in ([0, 2], [5, 0], [0, 0])]
    task = {"experts": experts, "router": {"vectors": "given", "top_k": 1}}
    found = lines("network", records, **task, network=network("mesh", "abc", combiner="voting"))
    assert list(map(statuses, found)) == [["router", "ran", "ran"], ["ran", "router", "ran"], ["ran", "router", "ran"]]
    assert [trace["similarity"] for trace in found[0].nodes] == [0, pytest.approx(0.8), None]


def test_hidden_states_route_the_prompt_and_then_each_parents_output(lines, checkpoints):
    texts = {"a": "Sums and numbers", "b": "Sums and numbers, and a good deal more than that", "c": "e", "d": "b"}
    experts = [saying(name, embedding=text) for name, text in texts.items()]
    dag = network("dag", "abcd", ["ac", "ad", "bc", "bd"], combiner="voting")
    [line] = lines(
        "network",
        [texts["b"]],
        "kv_cache.dtype=f32",
        experts=experts,
        router={"vectors": "hidden", "top_k": 1},
        network=dag,
    )
    assert statuses(line) == ["router", "ran", "router", "ran"]

    probe = "diagnostics.probes=[{id:h,stage:final_norm,layers:null,positions:null,dims:null,save:tensors}]"
    # Scoring never reads a text's last token.
    records = tiny.write_records([text + "." for text in texts.values()])
    files = sorted((de.run(tiny.score_config(checkpoints("plain"), records, probe)).dir / "probes").iterdir())
    means = [next(rows for rows in load_file(file).values() if rows.ndim == 2).mean(axis=0) for file in files]
    a, b, c, d = (mean / np.linalg.norm(mean) for mean in means)
    assert [trace["similarity"] for trace in line.nodes] == pytest.approx([a @ b, 1, c @ d, 1], abs=1e-5)


def test_a_lone_node_scores_as_task_score_does(lines):
    # One of these choices merges with the end of the context.
    records = [*CHOICES, {"context": "ac", "choices": ["x", "d"], "answer": 0}]
    settings = [records, "kv_cache.dtype=f32", tiny.write_merging_tokenizer()]
    plain = lines("score", *settings)
    task = {"mode": "score", "experts": [expert("a")], "ensembles": [ensemble("e", "a", "mixture")]}
    alone, merged = (lines("network", *settings, **task, network=lone(name)) for name in "ae")
    assert list(map(without_trace, alone)) == list(map(vars, plain))
    assert not find_faults(vars(alone[0]), "network_score.json")
    for ours, theirs in zip(merged, plain, strict=True):
        assert (ours.logprobs, ours.is_greedy) == (pytest.approx(theirs.logprobs, abs=1e-4), theirs.is_greedy)


def test_last_nodes_score_after_their_parents_and_vote_for_a_choice(lines, loras):
    experts = [
        saying("a"),
        expert("b", template="{input}{prompt}"),
        adapted("c", loras[0], 3.0),
        adapted("d", loras[1], 3.0),
    ]
    record = {"context": "Pick", "choices": list("stuvwxyz"), "answer": 0}
    nodes = [node(name, weight=weight) for name, weight in zip("abcd", (1, 1, 5, 1), strict=True)]
    found = lines(
        "network", [record], mode="score", experts=experts, network=network("dag", nodes, ["ab"], combiner="weighted")
    )
    plain = lines("score", [record | {"context": "aPick"}])
    assert [traces(line)["b"]["score"]["logprobs"] for line in found] == [line.logprobs[-1:] for line in plain]
    assert [(line.node, line.logprobs[-1:]) for line in found] == [
        ("c", traces(line)["c"]["score"]["logprobs"]) for line in found
    ]


def test_another_model_brings_its_own_stop_tokens_and_context(build, tmp_path):
    other = tiny.write_checkpoint(tmp_path / "other", eos_token_id=7, max_position_embeddings=100)
    run = de.run(
        build("network", ["hi"], experts=[expert("a"), expert("b", model=model(other))], network=network("chain", "ab"))
    )
    saved = de.load_config(run.dir / "config.yaml")
    assert [dict(each.sampling) for each in saved.task.experts] == [
        {},
        {"stop_token_ids": (7, tiny.EOS), "reasoning_format": None},
    ]
    assert (saved.kv_cache.max_seq_len, saved.task.experts[1].model.revision) == (100, None)


def test_a_node_passes_on_its_answer_without_the_reasoning(lines):
    task = {"experts": [expert("a"), expert("b")], "ensembles": [ensemble("both", "ab")]}
    changes = *thinking(), "sampling.max_tokens=16"
    [line] = lines("network", ["hi"], *changes, chat=True, **task, network=network("chain", ["both", "a"]))
    assert (line.prompt, line.reasoning, line.answer) == ("user:aa</s>assistant:<think>", "aaa", "aa")
