"""GSM8K, OpenBookQA and TruthfulQA in their authors' own files, from YAML alone."""

import pytest

import doppler_engine as de
from doppler_engine.tasks.evaluate.questions import QuestionSet
from tests.support.artifacts import folder_from
from tests.support.published import ROWS, write_config


@pytest.fixture(params=ROWS)
def published(request, tmp_path):
    return write_config(tmp_path / f"{request.param}.yaml", request.param, folder_from("DOPPLER_BENCHMARK_FILES"))


@pytest.mark.thorough
def test_every_row_makes_a_question(published):
    assert len(list(QuestionSet(de.load_config(published).task, 0))) == ROWS[published.stem]


@pytest.mark.hub
def test_the_stock_model_answers_some(published):
    run = de.run(de.load_config(published, ["backend=numpy", "task.data.limit=2", "sampling.max_tokens=32"]))
    assert [row.answer is None for row in run.results] == [False, False]
