"""task=score: the model's log-probabilities of given text."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.checks import Fields
from doppler_engine.config.root import SCORING_SECTIONS, Config, TaskSpec
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.engine.records import SCORE_RECORD
from doppler_engine.engine.results import Score
from doppler_engine.errors import Fault
from doppler_engine.tasks.data.records import RecordSource
from doppler_engine.tasks.outcomes import Outcome, outcome_of_scores, shared_outcomes
from doppler_engine.tasks.score.config import ScoreConfig


def _check_input(task: ScoreConfig, open_run: Any) -> None:
    if task.prompts is not None and not (task.data and task.data.source):
        RecordSource(task.prompts, SCORE_RECORD, None)
    if task.reference:
        from doppler_engine.tasks.score.reference import reference_run

        reference_run(task, open_run)


def _preview(config: Config[ScoreConfig]) -> str:
    if not (config.task.data and config.task.data.source):
        return ""
    from doppler_engine.tasks.score.texts import Texts

    texts = iter(Texts(config.task, config.seed, None))
    origin, record, _ = next(texts)
    deque(texts, maxlen=0)  # which checks the others
    parts = (f"--- {key} ---\n{value}" for key, value in record.items() if key not in ("id", "metadata"))
    return "\n".join([f"the first record ({origin}):", *parts])


def _has_one_source(fields: Fields) -> Iterator[Fault]:
    templates, expressions = ("task.context", "task.text"), ("task.words", "task.bytes")
    if not (fields["task.data"] and fields["task.data.source"]):
        of_data = ("subset", "split", "where", "shuffle", "limit") if fields["task.data"] else ()
        idle = [key for key in (*templates, *expressions) if fields[key] is not None]
        idle += [key for name in of_data if fields[key := f"task.data.{name}"]]
        yield from (Fault(key, "is for the rows of task.data.source, which is null") for key in idle)
        if fields["task.prompts"] is None:
            yield Fault("task.prompts", "can be null only with task.data.source")
        return
    from doppler_engine.tasks.data.templates import template_faults

    if fields["task.prompts"] not in (None, read_yaml(CONF / "task" / "score.yaml")["prompts"]):
        yield Fault("task.prompts", "would not be read, as task.data.source is given; give only one of them")
    if fields["task.context"] is not None and fields["task.text"] is None:
        yield Fault("task.text", "is null, but task.context needs a text to follow it")
    yield from template_faults(fields, templates, (*expressions, "task.data.where", "task.data.id"))


def _outcomes(settings: ScoreConfig, rows: Iterable[Score]) -> Iterator[Outcome]:
    """Continuations of a data set, such as LAMBADA's, are judged by their greedy match first."""
    if not settings.context:
        return shared_outcomes(settings, rows)
    outcomes = ((row.is_greedy, outcome_of_scores([row])) for row in rows)
    return (replace(each, values={"greedy_match": is_greedy, **each.values}) for is_greedy, each in outcomes)


def _windows_fit(fields: Fields) -> Iterator[Fault]:
    window, stride = fields["task.window"], fields["task.stride"]
    if window == "auto":
        return
    if stride != "auto" and stride >= window:
        yield Fault("task.stride", f"must be less than task.window={window}, to leave a token of context")
    if window > (length := fields["kv_cache.max_seq_len"]):
        yield Fault("task.window", f"{window} exceeds kv_cache.max_seq_len={length}")


SPEC = TaskSpec(
    config=ScoreConfig,
    schema="task.score.json",
    sections=SCORING_SECTIONS,
    task=f"{__name__}.task:ScoreTask",
    outcomes=_outcomes,
    lower_is_better=("kl_divergence",),
    paths=("prompts", "reference", "data.source", "data.source.*"),
    checks=(_has_one_source, _windows_fit),
    check_input=_check_input,
    needs_run={"reference": "compares two runs"},
    preview=_preview,
)
