import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.experiments.report import samples
from doppler_engine.experiments.report import samples as samples_module
from doppler_engine.experiments.store import StoredRun
from tests.report.sweeps import run_job
from tests.support import tiny


def spelled(card):
    return "".join(span.text for span in card.tokens.spans)


@pytest.fixture
def score(checkpoints):
    return lambda *records: de.run(tiny.score_config(checkpoints("plain"), tiny.write_records(records)))


def test_context_is_unshaded_and_a_split_character_has_the_sum_of_its_tokens(score):
    [result] = score({"context": "ab", "continuation": "cé"}).results
    shaded = samples_module.shaded(result)
    assert shaded.context == "<s>ab"
    assert [(span.text, span.logprob) for span in shaded.spans] == [
        ("c", result.logprobs[3]),
        ("é", pytest.approx(sum(result.logprobs[4:]))),
    ]


def test_less_likely_tokens_are_darker():
    assert [samples_module.TokenSpan("a", logprob, 1).shade for logprob in (0, -0.3, -1, -7, -900)] == [0, 1, 3, 5, 6]


def test_a_long_text_is_cut(score):
    shaded = samples_module.shaded(score({"text": "a" * (samples_module.MOST_TOKENS + 7)}).results[0])
    assert (len(shaded.spans), shaded.left_out) == (samples_module.MOST_TOKENS, 7)


def test_the_right_and_the_likeliest_choice_are_marked(score):
    run = score({"context": "a", "choices": ["a far longer choice", "b"], "answer": 0})
    [comparison] = samples.run_samples(StoredRun(run.dir)).comparisons
    assert [card.badges for card in comparison.cards] == [[("right answer", "good")], [("model's choice", "bad")]]


def test_jobs_are_aligned_by_id_and_sample_and_not_by_line(configure):
    prompts = tiny.write_records([{"id": "a", "prompt": "one"}, {"id": "b", "prompt": "two"}])
    rows = [
        run_job(configure, "s", job, {"task.samples": 2 - job}, prompts, f"seed={job}", "sampling=creative")
        for job in (0, 1)
    ]
    comparisons = samples.sweep_samples(Path("s"), ["task.samples"], rows).comparisons
    assert [(comparison.title, len(comparison.cards)) for comparison in comparisons] == [
        ("Record a, sample 0", 2),
        ("Record b, sample 0", 2),
        ("Record a, sample 1", 1),
        ("Record b, sample 1", 1),
    ]
    results = [list(StoredRun(Path(f"s/{job}")).results())[line] for job, line in [(0, 2), (1, 1)]]
    assert [spelled(card) for card in comparisons[1].cards] == ["".join(result.token_texts) for result in results]


def test_different_prompts_under_one_id_are_each_shown(configure):
    rows = [run_job(configure, "s", job, {"task.prompts": [text]}) for job, text in enumerate(["one", "two", "one"])]
    assert not samples.sweep_samples(Path("s"), ["task.prompts"], rows).comparisons[0].shares_prompt
    assert samples.sweep_samples(Path("s"), ["task.prompts"], rows[::2]).comparisons[0].shares_prompt


def test_settings_come_before_seeds_and_a_lost_job_is_named(configure, monkeypatch):
    monkeypatch.setattr(samples, "MOST_CARDS", 3)
    first = run_job(configure, "s", 0, {})
    rows = [first | {"job": job, "t": job // 2, "seed": job % 2} for job in range(6)]
    for job in (1, 2, 3, 5):
        shutil.copytree("s/0", f"s/{job}")
    found = samples.sweep_samples(Path("s"), ["t", "seed"], rows)
    assert [card.title for card in found.comparisons[0].cards] == ["job 0", "job 2"]
    assert found.notes[0].startswith("Job 4 is left out")
    assert found.notes[1].startswith("Showing 2 of 6 complete jobs")


def test_only_the_start_of_the_results_is_read_and_the_rest_is_declared(configure, monkeypatch):
    for limit, most in {"MOST_RECORDS": 2, "MOST_COMPARISONS": 2, "SEARCHED_SAMPLES": 4}.items():
        monkeypatch.setattr(samples, limit, most)
    rows = [run_job(configure, "s", 0, {"seed": 0}, tiny.write_records({"prompt": text} for text in "abcde"))]
    with Path("s/0/results.jsonl").open("a") as file:
        file.write("reading this line would fail\n")
    of_run, of_sweep = samples.run_samples(StoredRun(Path("s/0"))), samples.sweep_samples(Path("s"), ["seed"], rows)
    assert len(of_run.comparisons) == len(of_sweep.comparisons) == 2
    assert "2 of 5 samples" in of_run.notes[0]
    assert "a job has up to 5" in of_sweep.notes[0]
