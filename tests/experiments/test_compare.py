"""`doppler compare` and `de.compare`, on real folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import doppler_engine as de
from doppler_engine.experiments.values import Labels
from tests.support import tiny
from tests.support.graded import write_graded

GOOD, BAD, CLOSE = "1111111111111100", "1100000000000001", "1111111111111000"
GRADED = ["task.match=regex", "sampling.max_tokens=1"]


@pytest.fixture
def graded(configure):
    def graded(name, grades, *overrides):
        return de.run(configure(write_graded(f"{name}.jsonl", grades), *GRADED, f"output.dir={name}", *overrides))

    return graded


@pytest.fixture
def sweep(experiment):
    for name, grades in {"bad": BAD, "good": GOOD, "close": CLOSE}.items():
        write_graded(f"{name}.jsonl", grades)
    return lambda *overrides: de.sweep(experiment, [*GRADED, "output.dir=s", *overrides])


def test_two_runs_are_paired_by_id_and_not_by_line(graded, configure, doppler):
    graded("a", BAD)
    write_graded("b.jsonl", GOOD)
    Path("b.jsonl").write_text("".join(reversed(Path("b.jsonl").read_text().splitlines(keepends=True))))
    de.run(configure("task.prompts=b.jsonl", *GRADED, "task.samples=2", "output.dir=b"))
    status, out, _ = doppler("compare", "a", "b", "--json")
    found = json.loads(out)
    assert (status, found["difference"], found["wins"], found["losses"], found["questions"]) == (0, 11 / 16, 12, 1, 16)
    assert (found["p_value"], found["lost"]) == (pytest.approx(stats.binomtest(1, 13).pvalue), ["q15"])
    assert found["a"]["interval"] == pytest.approx(stats.binomtest(3, 16).proportion_ci(method="wilson"))
    assert found["interval"] == list(de.compare("a", "b").interval)
    assert doppler("compare", "b", "a")[1].startswith("A is better, beyond noise: by 0.688 in accuracy (p = 0.003).")

    clustered = de.compare("a", "b", cluster="subject")
    assert (clustered.clusters, clustered.p_value) == (4, 2 / 16)
    assert "With only 16 questions in 4 clusters, hardly any difference could show." in clustered.verdict
    with pytest.raises(de.InputError, match="'q0' has no topic to cluster by; its fields are subject"):
        de.compare("a", "b", cluster="topic")


def test_other_questions_are_refused_unless_those_in_common_are_asked_for(graded, doppler):
    graded("a", GOOD), graded("b", GOOD[:12])
    status, _, err = doppler("compare", "a", "b")
    assert (status, "b lacks the id 'q12'; --common compares the 12" in err) == (2, True)
    out = doppler("compare", "a", "b", "--common")[1]
    assert "within noise (p = 1.000). With 12 questions, a difference must be about 0.654 to show." in out
    assert "4 of 16 questions are left out" in out


def test_what_cannot_be_compared_is_refused_with_the_cause(graded, configure, doppler):
    graded("a", "10"), de.run(configure("output.dir=plain"))
    for arguments, cause in [
        (["a"], "is one run"),
        (["a", "nowhere"], "not a run folder"),
        (["a", "plain"], "no graded answers"),
        (["a", "a", "--metric", "acuracy"], "did you mean accuracy?"),
    ]:
        status, out, err = doppler("compare", *arguments)
        assert (status, out, cause in err) == (2, "", True)
    results = Path("a/results.jsonl")
    results.write_text(results.read_text().replace('"correct": false', '"correct": true'))
    assert "results.jsonl was edited after its run" in str(de.compare("a", "a"))


def test_scored_texts_compare_by_the_same_figure_as_their_metrics(checkpoints):
    texts = tiny.write_records({"text": "the quick brown fox jumps over"[: 4 + 3 * n]} for n in range(8))
    a, b = (de.run(tiny.score_config(checkpoints("plain"), texts, f"kv_cache.dtype={each}")) for each in ("f32", "f16"))
    found = de.compare(a, b)
    assert (found.metric, found.is_share) == ("mean_logprob", False)
    assert [found.b.mean, *found.b.interval] == pytest.approx(
        [b.metrics[f"mean_logprob{end}"] for end in ("", "_low", "_high")]
    )
    assert found.difference == pytest.approx(b.metrics["mean_logprob"] - a.metrics["mean_logprob"], rel=1e-6)
    assert b.metrics["perplexity_low"] == pytest.approx(np.exp(-found.b.interval[1]))


def test_an_evaluation_is_compared_by_its_own_clusters_and_any_of_its_metrics(checkpoints):
    rows = ({"q": f"Question {n}", "options": ["a", "bbb"], "right": n % 2, "passage": n // 3} for n in range(12))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"data": {"source": "rows.jsonl"}, "prompt": "{{ q }}", "choices": "{{ options }}", "cluster": "passage"}
    config = {"defaults": ["base", {"task": "evaluate"}], "task": task}
    sweep = de.sweep(config, [*tiny.overrides(checkpoints("plain")), "task.target='{{ right }}','{{ 0 }}'"])
    for metric in ("accuracy", "accuracy_per_byte"):
        found = de.compare(sweep.runs[0], sweep.runs[1], metric=metric)
        stored = [sweep.runs[0].metrics[metric + end] for end in ("", "_low", "_high")]
        assert (found.clusters, [found.a.mean, *found.a.interval]) == (4, pytest.approx(stored))
    assert "has different targets" in found.notes[0]


def test_a_sweep_is_ranked_with_its_seeds_pooled(sweep, doppler):
    sweep("task.prompts=bad.jsonl,good.jsonl,close.jsonl", "seed=0,1")
    best, close, bad = (ranking := de.compare("s")).standings
    assert [each.jobs for each in ranking.standings] == [[2, 3], [4, 5], [0, 1]]
    # A second seed asks no new question.
    assert best.interval == pytest.approx(stats.binomtest(14, 16).proportion_ci(method="wilson"))
    assert (close.p_value, bad.p_value) == (1, pytest.approx(3 * stats.binomtest(1, 13).pvalue))
    assert ranking.verdict.startswith("task.prompts=good.jsonl leads, but 1 of the 2 others is within noise.")
    assert json.loads(doppler("compare", "s", "--json")[1])["effects"][0]["size"] == 11 / 16

    # A job that holds another job's run does not count.
    shutil.rmtree("s/4"), shutil.rmtree("s/5"), shutil.copytree("s/2", "s/4")
    out = doppler("compare", "s")[1]
    assert out.startswith("task.prompts=good.jsonl is best, beyond noise.")
    assert "2 jobs failed or did not run, and cannot count: 4, 5" in out


def test_each_key_has_its_effect_and_a_gap_in_the_grid_is_pointed_out(sweep):
    sweep("task.samples=1,2", "task.prompts=bad.jsonl,good.jsonl")
    prompts, samples = de.compare("s").effects
    assert (prompts.keys, prompts.size, samples.size) == (["task.prompts"], 11 / 16, 0)
    assert prompts.standings[1].p_value == pytest.approx(stats.binomtest(1, 13).pvalue)
    shutil.rmtree("s/0")
    assert "is mixed with others" in str(de.compare("s"))


def test_a_sweep_ends_with_its_verdict(sweep, experiment, doppler):
    err = doppler("sweep", experiment, "task.prompts=bad.jsonl,good.jsonl", *GRADED)[2]
    assert "task.prompts=good.jsonl is best, beyond noise." in err


def test_labels_keep_the_part_that_differs_and_stay_apart():
    def labels(*values):
        rows = [{"k": value} for value in values]
        return [Labels(rows, ["k"]).value(row, "k") for row in rows]

    start = "You are a careful assistant, who answers questions about the world.\n"
    assert labels(f"{start}Be brief.\nA:", f"{start}Think first.\nA:", None) == [
        '"…Be brief…"',
        '"…Think first…"',
        "null",
    ]
    assert labels("Q: {{ q }}\nA:", "", 0.5, "greedy") == ['"Q: {{ q }}\\nA:"', '""', "0.5", "greedy"]
    assert len(set(labels("other", f"{start}a {start}", f"{start}b {start}"))) == 3
