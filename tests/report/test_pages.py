import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from scipy import stats

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from doppler_engine.experiments.report import page as page_module
from doppler_engine.experiments.report.page import run_report, sweep_report
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.values import number_text
from tests.report.sweeps import HOSTILE, row, run_job
from tests.support import tiny
from tests.support.graded import write_graded


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("fixture", ["hostile_run", "hostile_sweep"])
def test_markup_stays_text_and_nothing_is_linked(fixture, request):
    page = Page(request.getfixturevalue(fixture))
    assert HOSTILE in page.text
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src", "onerror"))
    assert any(name == "content" and value.startswith("default-src 'none';") for name, value in page.attributes)


def test_a_run_shows_its_figures_answers_config_and_receipt(configure):
    prompts = tiny.write_records(
        {"prompt": text, "expected": answer} for text, answer in [("a", "^"), ("b", "nowhere")]
    )
    run = StoredRun(de.run(configure(prompts, "task.match=regex", "seed=4711")).dir)
    text = Page(run_report(run)).text
    receipt = run.receipt
    facts = [receipt["results_sha256"], receipt["device"]["driver"], receipt["decisions"][0]["reason"]]
    for expected in [
        "accuracy0.5000 0.0945 to 0.905",
        "sample 0 correct",
        "sample 0 wrong",
        "nowhere",
        "seed: 4711",
        *facts,
    ]:
        assert expected in text
    assert "was changed" not in text


def test_edited_results_are_pointed_out(configure):
    folder = de.run(configure()).dir
    results = folder / "results.jsonl"
    results.write_bytes(results.read_bytes().replace(b"France", b"Sweden"))
    assert "results.jsonl was changed after the run" in run_report(StoredRun(folder))


def test_a_sweep_may_mix_tasks_and_a_bench_shows_its_rounds(checkpoints):
    def configure(*overrides):
        return de.load_config(None, [*tiny.overrides(checkpoints("plain")), *overrides])

    tasks = {
        "generate": ["sampling.max_tokens=4"],
        "score": ["task.window=256", "task.stride=100"],
        "bench": ["task.prompt_tokens=8", "task.warmup_seconds=0", "sampling.max_tokens=4"],
    }
    rows = [
        run_job(configure, "s", job, {}, f"task={task}", *overrides) | {"task": task}
        for job, (task, overrides) in enumerate(tasks.items())
    ]
    page = Page(sweep_report(Path("s"), ["task"], rows, {}))
    plots = [value for name, value in page.attributes if name == "aria-label"]
    assert plots[0] == "mean_logprob against task"
    assert "decode_tokens_per_second against task" in plots
    assert "_stderr" not in page.text
    assert Page(run_report(StoredRun(Path("s/2")))).tags.count("tr") == 1 + 3


def test_a_sweep_with_no_complete_job_shows_its_errors_and_what_was_left_out(monkeypatch):
    monkeypatch.setattr(page_module, "MOST_JOBS", 3)
    monkeypatch.setattr(page_module, "MOST_ERRORS", 1)
    errors = ["no \udcff\0 file", "disk full", "no \udcff\0 file"]
    rows = [*(row(job, "failed", error, t=job) for job, error in enumerate(errors)), row(3, "not run", t=3)]
    page = Page(sweep_report(Path("s"), ["t"], rows, {}))
    for expected in [
        "3 failed",
        "1 not run",
        "jobs 0, 2",
        "no \\udcff␀ file",
        "first 3 of 4 jobs",
        "first 1 of 2 different",
    ]:
        assert expected in page.text
    assert (page.tags.count("tr"), page.tags.count("svg")) == (1 + 3, 0)


def test_a_sweep_leads_with_its_verdict_and_ends_with_its_jobs(graded_sweep):
    html = de.report(graded_sweep).read_text()
    page = Page(html)
    sections = re.findall(r'<section id="(\w+)"', html)
    assert sections == ["verdict", "ranking", "keys", "disagreements", "jobs", "plots", "samples"]
    assert "ties for first, but 1 of the 3 others is within noise." in page.text
    assert "disagree on 13 of 16 questions" in page.text
    assert re.findall(r'<td class="h(\d)"><b>([\d.]+)', html) == [("8", "0.875")] * 2 + [("0", "0.188")] * 2
    # Of two prompts, only the part that differs is marked.
    assert set(re.findall("<mark>(.*?)</mark>", html)) == {"good", "bad"}
    assert HOSTILE in page.text
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)


def test_a_sweep_whose_jobs_share_no_question_says_why_it_has_no_ranking(experiment):
    for name in "ab":
        Path(f"{name}.jsonl").write_text(json.dumps({"id": name, "prompt": "x", "expected": "y"}))
    sweep = de.sweep(experiment, ["task.prompts=a.jsonl,b.jsonl", "task.match=exact", "sampling.max_tokens=1"])
    assert "no ranking: the runs have no question in common" in de.report(sweep).read_text()
    with pytest.raises(de.InputError, match="acuracy is not measured"):
        de.report(sweep, metric="acuracy")


def test_a_run_of_version_1_gets_intervals_from_its_rows():
    shutil.copytree(Path(__file__).parents[1] / "compatibility/v1/sweep", "old")
    first = de.load("old/0")
    count = len({row.id for row in first.results})
    low, high = stats.binomtest(round(first.metrics["accuracy"] * count), count).proportion_ci(method="wilson")
    for folder in ("old", "old/0"):
        assert f"{number_text(low, 3)} to {number_text(high, 3)}" in de.report(folder).read_text()


@pytest.mark.thorough
def test_a_lower_figure_can_be_better_and_a_key_of_numbers_gets_a_curve(checkpoints):
    texts = tiny.write_records({"text": "the quick brown fox jumps over"[: 12 + 2 * n]} for n in range(8))
    reference = de.run(config := tiny.score_config(checkpoints("plain"), texts))
    Path("score.yaml").write_text(config_yaml(config))
    overrides = [f"task.reference={reference.dir}", "kv_cache.dtype=f16,f32", "scheduler.max_batch=1,2,4"]
    ranking = de.compare(sweep := de.sweep("score.yaml", overrides))
    assert (ranking.metric, ranking.standings[0].settings["kv_cache.dtype"]) == ("kl_divergence", "f32")
    page = Page(de.report(sweep).read_text())
    assert "kl_divergence, lower is better" in page.text
    assert "disagree on 8 of 8 questions" in page.text
    assert next(value for name, value in page.attributes if name == "aria-label").endswith("scheduler.max_batch")


def test_greedy_seeds_are_one_configuration_with_the_interval_of_its_questions(experiment):
    overrides = [write_graded("six.jsonl", "111000"), "task.match=regex", "sampling.max_tokens=1", "seed=0,1"]
    text = Page(de.report(de.sweep(experiment, overrides)).read_text()).text
    assert "It has accuracy 0.500 (95% interval 0.188 to 0.812) on 6 questions." in text
