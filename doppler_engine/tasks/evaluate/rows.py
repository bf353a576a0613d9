"""The lines of an evaluation's results.jsonl, and how an answer is graded into one."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from doppler_engine.engine.results import Result, Row
from doppler_engine.errors import InputError
from doppler_engine.tasks.evaluate.config import EvaluateConfig
from doppler_engine.tasks.evaluate.graders import TOOL_CALLS, grader_named
from doppler_engine.text.patterns import Pattern

Label = str | int | float | None


@dataclass(frozen=True)
class AnswerKey:
    """What grading needs to know of a question, and the model never sees."""

    target: Any  # with choices: the right one's index, or a list of them
    group: Label
    cluster: Label


@dataclass(frozen=True, kw_only=True)
class GradedSample(Result):
    answer: str | None = field(default=None)  # type: ignore[assignment]  # as extracted from `response`
    response: str  # `text` without the reasoning and the tool calls
    target: Any
    score: float
    vote: str | None  # the answer in the form in which equal answers are the same text
    group: Label
    cluster: Label

    FORMAT = "evaluation"


@dataclass(frozen=True)
class GradedChoice(Row):
    prompt: str | list[str]
    text: str  # of the likeliest choice
    answer: int
    target: int | list[int]
    correct: bool
    choices: list[str]
    choice_logprobs: list[float]
    group: Label
    cluster: Label

    FORMAT = "evaluation"

    def accuracies(self) -> dict[str, float]:
        return {
            "accuracy": self.correct,
            "accuracy_per_character": self._is_right_by(len),
            "accuracy_per_byte": self._is_right_by(lambda choice: len(choice.encode())),
        }

    def _is_right_by(self, length: Callable[[str], int]) -> bool:
        """With each total divided by its choice's length. That leaves out the space that joins it to the prompt."""
        lengths = (max(1, length(choice.removeprefix(" "))) for choice in self.choices)
        means = [total / each for total, each in zip(self.choice_logprobs, lengths, strict=True)]
        return means.index(max(means)) in listed(self.target)


def listed(target: Any) -> list[Any]:
    return target if isinstance(target, list) else [target]


def target_texts(target: Any, grader: str | None) -> list[str]:
    """The accepted answers, as a grader takes them."""
    if grader == TOOL_CALLS:
        return [target if isinstance(target, str) else json.dumps(target, ensure_ascii=False)]
    return list(map(str, listed(target)))


def check_target(target: Any, grader: str | None) -> None:
    assert grader
    accepted = listed(target) or [None]
    if grader != TOOL_CALLS and not all(isinstance(each, str | int | float) and str(each).strip() for each in accepted):
        raise InputError(f"task.target must give a text, a number or a list of them, none empty, not {target!r:.80}")
    for text in target_texts(target, grader):
        grader_named(grader).check(text)


def graded_choice(
    name: str | int, prompt: str | list[str], choices: list[str], logprobs: list[float], key: AnswerKey
) -> GradedChoice:
    answer = logprobs.index(max(logprobs))
    is_right = answer in listed(key.target)
    return GradedChoice(
        name, 0, prompt, choices[answer], answer, key.target, is_right, choices, logprobs, key.group, key.cluster
    )


def graded_sample(task: EvaluateConfig, sample: Result, key: AnswerKey) -> GradedSample:
    """`sample` may have been graded before."""
    assert task.grader
    grader, targets = grader_named(task.grader), target_texts(key.target, task.grader)
    response = sample.response if isinstance(sample, GradedSample) else sample.answer
    answer = _extracted(task, sample, response)
    vote = None if answer is None else grader.canonical(answer)
    score = float(max(grader.score(answer, target) for target in targets)) if answer is not None else 0.0
    generated = {each.name: getattr(sample, each.name) for each in fields(Result)}
    generated |= {"answer": None if vote is None else answer, "expected": targets, "correct": score == 1}
    return GradedSample(**generated, response=response, score=score, vote=vote, **vars(key))


def _extracted(task: EvaluateConfig, sample: Result, response: str) -> str | None:
    if task.grader == TOOL_CALLS:
        calls = [call["function"] for call in sample.tool_calls or ()]
        return None if sample.tool_call_error else json.dumps(calls, ensure_ascii=False)
    found = [response] if task.extract is None else Pattern(task.extract).captures(response)
    return (found[0 if task.occurrence == "first" else -1].strip() or None) if found else None
