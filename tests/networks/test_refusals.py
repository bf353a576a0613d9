import re

import pytest

import doppler_engine as de
from tests.support import tiny
from tests.support.networks import adapted, ensemble, expert, lone, model, network, node
from tests.support.tools import tool

ABC = [expert(name) for name in "abc"]
GIVEN = {"experts": [expert("a", embedding=[1, 0])], "router": {"vectors": "given", "top_k": 1}}
HIDDEN = {"vectors": "hidden", "top_k": 1}
FAULTS = {
    "they form a cycle: ": {"network": network("dag", "abc", ["ab", "bc", "cb"])},
    "there is no node 'x'": {"network": network("dag", "ab", ["ax"])},
    "repeats an earlier edge": {"network": network("dag", "ab", ["ab", "ab"])},
    "there is no expert or ensemble 'x'": {"network": lone("x")},
    "task.network.nodes.1.id: the id a is taken": {"network": network("chain", "aa")},
    "must be one of chain, mesh, tree, dag": {"network": network("ring", "ab")},
    "edges: has no effect in a mesh": {"network": network("mesh", "ab", ["ab"])},
    "a tree has one root": {"network": network("tree", "abc", ["ab"], combiner="voting")},
    "c has 2 parents": {"network": network("tree", "abc", ["ab", "ac", "bc"])},
    "must choose among the outputs of a, b": {"network": network("mesh", "ab")},
    "nodes.1.weight: must be a number": {"network": network("mesh", [node("a", weight=1), "b"], combiner="weighted")},
    "task.experts.1.id: the id a is taken": {"experts": [expert("a"), expert("a")]},
    "experts.0.sampling.temprature: is not a known key": {"experts": [expert("a", sampling={"temprature": 1})]},
    "experts.0.sampling.logit_bias: token 999": {"experts": [expert("a", sampling={"logit_bias": {"999": 1}})]},
    "a network takes no tools": {"experts": [expert("a", sampling={"tool_format": "hermes"})]},
    "for `tools`, use task=generate": {"records": [{"prompt": "a", "tools": [tool()]}]},
    "has neither {prompt} nor {input}": {"experts": [expert("a", template="{promt}")]},
    "task.experts.0: ": {"experts": [adapted("a", "/no/such/adapter")]},
    "/no/such/model": {"experts": [expert("a", model=model("/no/such/model"))]},
    "members.1: there is no expert 'x'": {"ensembles": [ensemble("e", "ax")]},
    "needs one for each of the 2 members, not all 0": {"ensembles": [ensemble("e", "ab", weights=[0, 0])]},
    "temperature: must be a number >= 0.001": {"ensembles": [ensemble("e", "ab", temperature=0)]},
    "13 members cannot run together": {"ensembles": [ensemble("e", "a" * 13)]},
    "has no effect without task.router": {"experts": GIVEN["experts"]},
    "has 1 numbers, but an earlier one has 2": GIVEN | {"experts": [*GIVEN["experts"], expert("b", embedding=[1])]},
    "the base model's hidden state has 72": GIVEN | {"router": HIDDEN},
    "the embedding of a: the router's text has 301": {"experts": [expert("a", embedding="x" * 300)], "router": HIDDEN},
    "line 1: task.router.vectors=given needs a list": GIVEN,
    "has 3 numbers, but the experts' embeddings have 2": GIVEN
    | {"records": [{"prompt": "a", "metadata": {"embedding": [1, 2, 3]}}]},
    "give `prompt` or `messages`, not `token_ids`": {"records": [{"token_ids": [1]}]},
    "adapters belong to experts": {"records": [{"prompt": "a", "adapters": []}]},
    "on a node that only scores": {"mode": "score", "network": network("chain", [node("a", temperature=1)])},
    "this record has none": {"mode": "score", "records": [{"text": "abc"}]},
    "line 1: expert a: the prompt has 305 tokens": {"experts": [expert("a", system="x" * 300)]},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_network_is_refused_before_any_weights_load(message, lines, monkeypatch):
    monkeypatch.delattr("doppler_engine.tasks.network.task.ExpertRuntime")
    task = {"experts": ABC, "network": lone("a"), "records": ["hi"]} | FAULTS[message]
    with pytest.raises(de.InputError, match=re.escape(message)):
        lines("network", task.pop("records"), **task)


def test_advice_on_an_experts_model_names_the_experts_own_key(lines, tmp_path):
    tiny.write_small_files(tmp_path / "odd", tiny.SETTINGS | {"note": "x"})
    with pytest.raises(de.ConfigError, match=r"set task\.experts\.0\.model\.ignore_settings=\[note\]"):
        lines("network", ["hi"], experts=[expert("a", model=model(tmp_path / "odd"))], network=lone("a"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.search.elites=20", "leaves none of task.search.population=20"),
        ("task.space.temperature.min=2", "must be at most task.space.temperature.max"),
        ("task.fitness.metric=perplexity", "task.mode=generate gives only"),
        ("task.match=null", "task.fitness.metric=accuracy needs exact"),
        ("diagnostics=trace", "cannot follow a network's nodes"),
    ],
)
def test_a_bad_search_is_refused(override, message, build):
    with pytest.raises(de.ConfigError, match=message):
        build("evolve", ["hi"], override)


def test_accuracy_in_score_mode_needs_choices(lines):
    with pytest.raises(de.ConfigError, match="accuracy needs `choices` in every record"):
        lines("evolve", [{"context": "a", "continuation": "b"}], mode="score", match=None)


def test_an_input_that_outgrows_the_context_names_its_record_and_expert(lines):
    experts = [expert("a"), expert("b", template="{input}" * 60)]
    with pytest.raises(de.RunError, match=r"record 'q': expert b: the prompt has \d+ tokens"):
        lines("network", [{"id": "q", "prompt": "hi"}], experts=experts, network=network("chain", "ab"))
