"""Each bundled benchmark against lm-evaluation-harness's own task, on model-written rows in the hub's layout."""

import pytest

import doppler_engine as de
from tests.support import harness
from tests.support.benchmarks import BENCHMARKS, write_benchmark, write_repository

pytestmark = [pytest.mark.oracle, pytest.mark.hub]
WINDOW = 24  # so that a page of WikiText takes several


@pytest.fixture(scope="module")
def model():
    return harness.load_model(8)


@pytest.fixture(scope="module")
def engine():
    with de.Engine(de.load_config(None, ["backend=numpy"])) as engine:
        yield engine


@pytest.fixture
def ours(engine, tmp_path):
    def ours(name, *overrides):
        source = f"task.data.source={write_benchmark(tmp_path, name)}"
        settings = [f"experiment={name}", source, "backend=numpy", "kv_cache.dtype=f32", *overrides]
        return de.run(de.load_config(None, settings), engine)

    return ours


@pytest.fixture
def theirs(model, tmp_path):
    def theirs(name, subject=None, model=model, **options):
        task, splits = BENCHMARKS[name]
        if subject:
            splits = {split: [row for row in rows if row["subject"] == subject] for split, rows in splits.items()}
            task = f"{task}_{subject}"
        rows = next(iter(splits.values()))
        data = write_repository(tmp_path / task, "default", dict.fromkeys(("train", "validation"), rows) | splits)
        changes = {"fewshot_config": {"sampler": "first_n"}} if options.get("num_fewshot") else {}
        harness.write_task(tmp_path, task, data, dataset_name="default", **changes)
        return harness.evaluate(tmp_path, task, model, **options)

    return theirs


def assert_same_choices(rows, questions):
    for row, question in zip(rows, questions, strict=True):
        prompts = row.prompt if isinstance(row.prompt, list) else [row.prompt] * len(row.choices)
        assert list(zip(prompts, row.choices, strict=True)) == question["arguments"]
        assert row.choice_logprobs == pytest.approx([total for total, _ in question["filtered_resps"]], abs=1e-3)
        assert row.correct == question["acc"]


@pytest.mark.parametrize(
    "name", ["openbookqa", "arc_easy", "arc_challenge", "hellaswag", "winogrande", "truthfulqa_mc1"]
)
def test_multiple_choice(name, ours, theirs):
    run, found = ours(name), theirs(name)
    assert_same_choices(run.results, found["questions"])
    if "acc_norm,none" in found["figures"]:
        assert run.metrics["accuracy_per_character"] == pytest.approx(found["figures"]["acc_norm,none"])


@pytest.mark.parametrize("name", ["arc_easy", "winogrande"])
def test_multiple_choice_with_an_example(name, ours, theirs):
    """Both take it from the questions, so the first question, which cannot be its own example, is left out."""
    run = ours(name, "task.fewshot.count=1", "task.fewshot.split=null")
    assert_same_choices(run.results[1:], theirs(name, num_fewshot=1)["questions"][1:])


def test_mmlu_has_the_examples_and_the_figure_of_each_subject(ours, theirs):
    run = ours("mmlu", "task.fewshot.count=2")
    assert len(run.metrics["groups"]) == 2
    for group in run.metrics["groups"]:
        found = theirs("mmlu", group["group"], num_fewshot=2)
        assert_same_choices([row for row in run.results if row.group == group["group"]], found["questions"])
        assert group["accuracy"] == found["figures"]["acc,none"]


def test_gsm8k(ours, theirs):
    run, found = ours("gsm8k", "sampling.max_tokens=24"), theirs("gsm8k", gen_kwargs={"max_gen_toks": 24})
    for row, question in zip(run.results, found["questions"], strict=True):
        [(prompt, settings)] = question["arguments"]
        assert (row.prompt, list(run.config.sampling.stop)) == (prompt, settings["until"])
        assert (row.text, row.correct) == (question["resps"][0][0], question["exact_match"])


def test_lambada(ours, theirs):
    run, found = ours("lambada"), theirs("lambada")
    pairs = [("".join(row.token_texts).removesuffix(row.text), row.text) for row in run.results]
    assert pairs == [question["arguments"][0] for question in found["questions"]]
    assert run.metrics["greedy_match"] == found["figures"]["acc,none"]
    assert run.metrics["word_perplexity"] == pytest.approx(found["figures"]["perplexity,none"], rel=1e-3)


def test_wikitext(ours, theirs):
    run = ours("wikitext", f"task.window={WINDOW + 1}", f"task.stride={WINDOW}")
    found = theirs("wikitext", model=harness.load_model(8, max_length=WINDOW))
    assert [row.text for row in run.results] == [question["arguments"][0][0] for question in found["questions"]]
    for name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        assert run.metrics[name] == pytest.approx(found["figures"][f"{name},none"], rel=1e-4)
