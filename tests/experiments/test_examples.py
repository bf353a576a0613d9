"""Every file in conf/experiment runs, with the command that its first line gives."""

import json
from pathlib import Path

import pytest

from doppler_engine.bundled import CONF
from tests.support.benchmarks import BENCHMARKS
from tests.support.sweeps import column

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(
        path, id=path.stem, marks=pytest.mark.plugins if "optuna" in path.read_text() else pytest.mark.thorough
    )
    for path in sorted((CONF / "experiment").glob("*.yaml"))
    if path.stem not in BENCHMARKS  # whose data is on the hub; tests/evaluate/test_hub.py runs them
    and not path.stem.startswith(("ioi_", "moods", "steering"))  # which tests/interventions runs, in their order
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_an_example_runs_on_a_tiny_model(path, doppler, checkpoints):
    command = path.read_text().splitlines()[0].partition("  doppler ")[2].split()
    assert command[1] == f"experiment={path.stem}"
    if "speculative: draft" in path.read_text():
        command.append(f"speculative.draft.source={checkpoints('yarn')}")
    if "task: energy" not in path.read_text():
        command.append(f"model.source={checkpoints('plain')}")
    assert doppler(*command, "backend=numpy")[0] == 0


def test_the_speculation_example_shows_how_often_drafts_are_right_and_the_speed(doppler, checkpoints):
    models = (f"{key}.source={checkpoints('plain')}" for key in ("model", "speculative.draft"))
    out = doppler("sweep", "experiment=speculation", *models, "backend=numpy", "sampling.max_tokens=8")[1]
    assert out.splitlines()[0].split()[-2:] == ["acceptance_rate", "decode_tokens_per_second"]


@pytest.mark.hub
def test_the_scoring_examples_show_what_they_say_on_the_stock_model(doppler):
    assert doppler("sweep", "experiment=context_length", "backend=numpy", "output.dir=context")[0] == 0
    short, middle, long = column("context", "perplexity")
    assert short > middle > long
    assert doppler("run", "experiment=multiple_choice", "backend=numpy", "output.dir=choice")[0] == 0
    assert json.loads(Path("choice/metrics.json").read_text())["accuracy"] > 0.6


@pytest.mark.hub
def test_an_int8_cache_costs_the_stock_model_under_one_percent(doppler):
    assert doppler("sweep", "experiment=cache_compression", "backend=numpy", "output.dir=cache")[0] == 0
    plain, int8, _, int4 = column("cache", "perplexity")
    assert 0 < abs(int8 / plain - 1) < 0.01
    assert int4 > int8


@pytest.mark.parametrize("page", ["README.md", "docs/experiments.md"])
def test_the_docs_show_the_prompts_example_as_it_is_bundled(page):
    lines = (CONF / "experiment/prompts.yaml").read_text().splitlines(keepends=True)
    assert "".join(line for line in lines if not line.startswith("#")) in (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.hub
def test_the_docs_show_its_verdict_as_it_is_printed(doppler):
    assert doppler("sweep", "experiment=prompts", "output.dir=prompts")[0] == 0
    printed = doppler("compare", "prompts")[1]
    assert all(printed in (ROOT / page).read_text(encoding="utf-8") for page in ("README.md", "docs/experiments.md"))
