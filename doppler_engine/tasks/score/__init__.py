"""task=score: the model's log-probabilities of given text."""

from collections.abc import Iterator
from typing import Any

from doppler_engine.config.checks import Fields
from doppler_engine.config.root import SCORING_SECTIONS, TaskSpec
from doppler_engine.engine.records import SCORE_RECORD
from doppler_engine.errors import Fault
from doppler_engine.tasks.data import RecordSource
from doppler_engine.tasks.outcomes import shared_outcomes
from doppler_engine.tasks.score.config import ScoreConfig


def _check_input(task: ScoreConfig, open_run: Any) -> None:
    RecordSource(task.prompts, SCORE_RECORD, None)
    if task.reference:
        from doppler_engine.tasks.score.reference import reference_run

        reference_run(task, open_run)


def _windows_fit(fields: Fields) -> Iterator[Fault]:
    window, stride = fields["task.window"], fields["task.stride"]
    if stride >= window:
        yield Fault("task.stride", f"must be less than task.window={window}, to leave a token of context")
    if window > (length := fields["kv_cache.max_seq_len"]):
        yield Fault("task.window", f"{window} exceeds kv_cache.max_seq_len={length}")


SPEC = TaskSpec(
    config=ScoreConfig,
    schema="task.score.json",
    sections=SCORING_SECTIONS,
    task=f"{__name__}.task:ScoreTask",
    outcomes=shared_outcomes,
    lower_is_better=("kl_divergence",),
    paths=("prompts", "reference"),
    checks=(_windows_fit,),
    check_input=_check_input,
    needs_run={"reference": "compares two runs"},
)
