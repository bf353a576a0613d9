from html.parser import HTMLParser
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.experiments.report import page as page_module
from doppler_engine.experiments.report.page import run_report, sweep_report
from doppler_engine.experiments.store import StoredRun
from tests.report.sweeps import HOSTILE, row, run_job
from tests.support import tiny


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
    for expected in ["accuracy0.5000 ± 0.50", "sample 0 correct", "sample 0 wrong", "nowhere", "seed: 4711", *facts]:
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
    assert plots[0] == "perplexity against task"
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


def test_the_standard_error_is_explained_only_where_a_figure_has_one(configure):
    one, two = (run_report(StoredRun(de.run(configure(f"task.prompts={each}")).dir)) for each in ("[a]", "[a,b]"))
    assert ("±" in one, "± is one standard error" in two) == (False, True)
