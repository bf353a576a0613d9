"""GSM8K, OpenBookQA and TruthfulQA in their authors' own files, from YAML alone."""

import pytest

import doppler_engine as de
from doppler_engine.tasks.evaluate.questions import QuestionSet
from tests.support.artifacts import folder_from
from tests.support.published import ROWS, write_config

# The answers are those of Transformers in float32. The model ends its turn at once after many a GSM8K question.
FIRST_ROWS = {
    "openbookqa": ([3, 3], [1, 0]),
    "gsm8k": ([None, None, None, "20"], ["18", "3", "70000", "540"]),
    "truthfulqa": ([2, 2], [0, 0]),
}


@pytest.fixture(params=ROWS)
def published(request, tmp_path):
    return write_config(tmp_path / f"{request.param}.yaml", request.param, folder_from("DOPPLER_BENCHMARK_FILES"))


@pytest.mark.thorough
def test_every_row_makes_a_question(published):
    assert len(list(QuestionSet(de.load_config(published).task, 0))) == ROWS[published.stem]


@pytest.mark.hub
def test_the_stock_model_answers_some(published):
    answers, targets = FIRST_ROWS[published.stem]
    short = ["sampling.max_tokens=24"] * (published.stem == "gsm8k")
    run = de.run(de.load_config(published, ["backend=numpy", f"task.data.limit={len(answers)}", *short]))
    assert [(row.answer, row.target) for row in run.results] == list(zip(answers, targets, strict=True))
