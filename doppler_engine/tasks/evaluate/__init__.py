"""task=evaluate: ask a data set's questions, and grade the answers."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.checks import Fields
from doppler_engine.config.root import GENERATING_SECTIONS, Config, TaskSpec
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import Fault, InputError
from doppler_engine.tasks.data.templates import template_faults
from doppler_engine.tasks.evaluate.config import EvaluateConfig
from doppler_engine.tasks.evaluate.graders import TOOL_CALLS, grader_named
from doppler_engine.tasks.evaluate.questions import QuestionSet
from doppler_engine.tasks.outcomes import Outcome
from doppler_engine.text.patterns import Pattern


def _templates_compile(fields: Fields) -> Iterator[Fault]:
    templates, expressions = (
        ["prompt", "target", "choices", "system", "tools"],
        ["by", "cluster", "data.where", "data.id"],
    )
    if fields["task.fewshot"]:
        templates, expressions = [*templates, "fewshot.answer"], [*expressions, "fewshot.where", "fewshot.same"]
    yield from template_faults(fields, *([f"task.{key}" for key in keys] for keys in (templates, expressions)))


def _has_data(fields: Fields) -> Iterator[Fault]:
    if fields["task.data.source"] is None:
        yield Fault("task.data.source", "is null; name a file, or a data set on the hub")


def _choices_are_only_scored(fields: Fields) -> Iterator[Fault]:
    if fields["task.choices"] is None:
        return
    neutral = {"task.samples": 1, "task.extract": None, "task.tools": None, "speculative.name": "none"}
    for key, value in neutral.items():
        if fields[key] != value:
            yield Fault(key, f"must be {value or 'null'} with task.choices, as nothing is generated")
    # The stock `auto` fields describe the model, and a saved config has them decided.
    for name, value in read_yaml(CONF / "sampling" / "greedy.yaml").items():
        if value != "auto" and fields[f"sampling.{name}"] != value:
            problem = f"has no effect with task.choices, as nothing is generated; leave it at {json.dumps(value)}"
            yield Fault(f"sampling.{name}", problem)
    if fields["task.grader"] not in (None, "exact"):
        yield Fault("task.grader", "must be exact or null with task.choices, as the likeliest choice is the answer")


def _can_grade(fields: Fields) -> Iterator[Fault]:
    if fields["task.occurrence"] == "first" and fields["task.extract"] is None:
        yield Fault("task.occurrence", "chooses among the matches of task.extract, which is null")
    if fields["task.choices"] is not None:
        return
    for key, make in (("task.extract", Pattern), ("task.grader", grader_named)):
        try:
            if fields[key] is not None:
                make(fields[key])
        except InputError as error:
            yield Fault(key, str(error))
    if fields["task.grader"] is None:
        yield Fault("task.grader", "can be null only with task.choices")
    if fields["task.grader"] == TOOL_CALLS and fields["task.tools"] is None:
        yield Fault("task.tools", f"is null, but task.grader={TOOL_CALLS} needs tools that the model can call")
    if fields["task.grader"] == TOOL_CALLS and fields["task.extract"] is not None:
        yield Fault("task.extract", f"must be null with task.grader={TOOL_CALLS}")


def _chat_is_on(fields: Fields) -> Iterator[Fault]:
    for key in ("task.tools", "task.chat_variables", *["task.fewshot.as_turns"] * bool(fields["task.fewshot"])):
        if fields[key] and not fields["task.chat"]:
            yield Fault(key, "needs task.chat=true")


def _preview(config: Config[EvaluateConfig]) -> str:
    questions = iter(QuestionSet(config.task, config.seed))
    first = next(questions, None)
    deque(questions, maxlen=0)  # which checks the others
    return first.description() if first else ""


def _outcomes(settings: EvaluateConfig, rows: Iterable[Any]) -> Iterator[Outcome]:
    from doppler_engine.tasks.evaluate.metrics import evaluation_outcomes

    return evaluation_outcomes(settings, rows)


SPEC = TaskSpec(
    config=EvaluateConfig,
    schema="task.evaluate.json",
    sections=GENERATING_SECTIONS,
    task=f"{__name__}.task:EvaluateTask",
    outcomes=_outcomes,
    paths=("data.source", "data.source.*", "fewshot.source", "fewshot.source.*"),
    checks=(_has_data, _templates_compile, _choices_are_only_scored, _can_grade, _chat_is_on),
    preview=_preview,
)
