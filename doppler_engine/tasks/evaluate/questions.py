"""From a row to a question: its prompt with any examples, its choices and its target. No model is needed."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.config.sections import DataConfig
from doppler_engine.engine.records import PROMPT_RECORD, Record, located
from doppler_engine.errors import InputError, refuse
from doppler_engine.tasks.data.dataset import DataRow, Dataset
from doppler_engine.tasks.data.templates import DataFields, RowTemplate
from doppler_engine.tasks.evaluate.config import EvaluateConfig, FewshotConfig
from doppler_engine.tasks.evaluate.graders import TOOL_CALLS
from doppler_engine.tasks.evaluate.rows import AnswerKey, Label, check_target, listed
from doppler_engine.text.chat import Message

Asked = str | list[Message]
_AFTER_SYSTEM = "\n\n"


@dataclass(frozen=True)
class EvalQuestion:
    origin: str
    id: str | int
    records: list[Record]  # prompt records: one, or one for each choice
    choices: list[str] | None
    key: AnswerKey

    def description(self) -> str:
        """What `doppler check` shows."""
        lines = [f"the first question ({self.origin}):"]
        for record in self.records:
            for message in record.get("messages") or [{"role": "prompt", "content": record["prompt"]}]:
                lines += [f"--- {message['role']} ---", str(message.get("content"))]
        if self.choices:
            lines += ["--- choices ---", *(f"{index}: {choice!r}" for index, choice in enumerate(self.choices))]
        return "\n".join([*lines, "--- target ---", json.dumps(self.key.target, ensure_ascii=False)])


@dataclass(frozen=True)
class _Rendered:
    prompts: list[Asked]
    choices: list[str] | None
    target: Any

    @property
    def identity(self) -> str:
        """Rows that ask the same are the same question, whichever files they are in."""
        return repr((self.prompts, self.choices))


class _Templates:
    """The templates that a question and an example share."""

    def __init__(self, task: EvaluateConfig) -> None:
        self._task = task
        self._prompt, self._choices, self._target = (_compiled(task, key) for key in ("prompt", "choices", "target"))
        self.names = {name for each in (*self._prompt, *self._choices, *self._target) for name in each.names}
        self._numeral_readings: set[str] = set()

    def _value(self, key: str, templates: list[RowTemplate], row: DataFields) -> Any:
        values = [template.value(row) for template in templates]
        setting = getattr(self._task, key)
        return values if isinstance(setting, tuple) else values[0] if values else setting

    def parts(self, row: DataFields) -> _Rendered:
        for template in (*self._prompt, *self._choices, *self._target):
            template.refuse_format_fields(row)
        prompt = self._value("prompt", self._prompt, row)
        is_conversation = isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt)
        if is_conversation and not self._task.chat:
            raise InputError("task.prompt gives messages, which need task.chat=true")
        prompts = [prompt] if is_conversation else list(map(self._prompt[0].as_text, listed(prompt)))
        is_listed = isinstance(prompt, list) and not is_conversation
        if (target := self._value("target", self._target, row)) is None:
            raise InputError("task.target is null; leave such rows out with task.data.where")
        if not self._choices:
            if is_listed:
                raise InputError("task.prompt gives a list, which is one prompt for each of task.choices; that is null")
            check_target(target, self._task.grader)
            return _Rendered(prompts, None, target)
        choices = self._choice_texts(self._value("choices", self._choices, row), len(prompts) if is_listed else None)
        right = sorted({index for each in listed(target) for index in self._indices(each, choices)})
        if not right:
            raise InputError("task.target gives an empty list")
        return _Rendered(prompts, choices, right if len(right) > 1 else right[0])

    def _choice_texts(self, given: Any, prompts: int | None) -> list[str]:
        if prompts is not None and not isinstance(given, list):
            given = [given] * prompts
        if not isinstance(given, list) or len(given) < 2:
            cure = "; to make one from a text, use split() or the filter fromjson" * isinstance(given, str)
            raise InputError(f"task.choices must give a list of two or more, not {given!r:.80}{cure}")
        if prompts not in (None, len(given)):
            raise InputError(f"task.prompt gives {prompts} prompts, and task.choices {len(given)} choices")
        if "" in (choices := list(map(self._choices[0].as_text, given))):
            raise InputError(f"task.choices gives an empty choice: {choices!r:.200}")
        return choices

    def _indices(self, target: Any, choices: list[str]) -> list[int]:
        """A number is an index. A text is a choice, or else an index, since a CSV file has only texts."""
        if type(target) in (int, float) and target in range(len(choices)):
            return [int(target)]
        if isinstance(target, str | bool):
            text, numerals = str(target).strip(), list(map(str, range(len(choices))))
            found = [index for index, choice in enumerate(choices) if choice.strip() == text]
            if text in numerals and found != [int(text)]:
                self._numeral_readings.add("a choice" if found else "an index")
                if len(self._numeral_readings) > 1:
                    raise InputError("task.target is a choice in some rows and an index in others; add `| int`")
                return found or [int(text)]
            if found:
                return found
        raise InputError(
            f"task.target gives {target!r:.80}, which is neither an index from 0 to {len(choices) - 1} "
            f"nor among the choices {choices!r:.300}"
        )


def _compiled(task: EvaluateConfig, key: str) -> list[RowTemplate]:
    sources = setting if isinstance(setting := getattr(task, key), tuple) else [setting]
    return [RowTemplate(f"task.{key}", source) for source in sources if isinstance(source, str)]


def _expression(key: str, source: str | None) -> RowTemplate | None:
    return RowTemplate.of_expression(f"task.{key}", source) if source else None


def _label(template: RowTemplate | None, row: DataFields) -> Label:
    label: Label = template.value(row) if template else None
    if template and not isinstance(label, Label):
        raise InputError(f"{template.key} must give a text or a number, not {label!r:.80}")
    return label


def examples_data(task: EvaluateConfig) -> DataConfig:
    """Without a source of their own, examples come from the data set of the questions."""
    assert task.fewshot
    own, data = task.fewshot, task.data
    if own.source is None:
        place = replace(data, subset=own.subset or data.subset, split=own.split or data.split)
    else:
        place = replace(data, source=own.source, subset=own.subset, split=own.split, revision=own.revision)
    return replace(place, where=own.where, shuffle=own.shuffle, limit=None, id=None)


class _Examples:
    """Holds only as many as a question can need: `count`, and spares for a question that is among them.

    With `per_question` it holds all.
    """

    def __init__(self, task: EvaluateConfig, settings: FewshotConfig, seed: int, templates: _Templates) -> None:
        self._task, self._count, self._varies = task, settings.count, settings.per_question
        self._same = _expression("fewshot.same", settings.same)
        self._answer = None if settings.answer is None else RowTemplate("task.fewshot.answer", settings.answer)
        self.dataset = Dataset("task.fewshot", examples_data(task), seed, templates.names)
        if (
            settings.source is None
            and not self.dataset.location.has_splits
            and settings.split not in (None, task.data.split)
        ):
            problem = f"is null, but task.data.source names files, which have no split {settings.split}"
            raise refuse("task.fewshot.source", f"{problem}; name the file of examples")
        self._pools = defaultdict[Label, list[tuple[str, tuple[str, str]]]](list)
        for origin, _, row in self.dataset:
            with located(origin):
                if not self._is_full(pool := self._pools[_label(self._same, row)]):
                    pool.append(((parts := templates.parts(row)).identity, self._shown(parts, row)))
            if not self._same and self._is_full(pool):
                break

    def _is_full(self, pool: list[tuple[str, tuple[str, str]]]) -> bool:
        if self._varies:
            return False
        return len(pool) - max(Counter(identity for identity, _ in pool).values(), default=0) >= self._count

    def _shown(self, parts: _Rendered, row: DataFields) -> tuple[str, str]:
        """Its prompt, and its answer."""
        right = listed(parts.target)[:1]
        prompt = parts.prompts[right[0] if len(parts.prompts) > 1 else 0]
        if not isinstance(prompt, str):
            raise InputError("task.prompt gives messages, which cannot be an example; set task.fewshot.count=0")
        if self._answer:
            self._answer.refuse_format_fields(row)
            return prompt, self._answer.text(row)
        if self._task.grader == TOOL_CALLS:
            raise InputError(f"an example for task.grader={TOOL_CALLS} needs task.fewshot.answer")
        return prompt, parts.choices[right[0]] if parts.choices else " " * bool(prompt[-1:].strip()) + str(right[0])

    def for_question(self, parts: _Rendered, row: DataRow) -> list[tuple[str, str]]:
        """The choice follows from the id alone, so that the jobs of a sweep over prompts have the same examples."""
        pool, own = self._pools[label := _label(self._same, row.fields)], parts.identity
        first = int.from_bytes(hashlib.sha256(ascii(row.id).encode()).digest()) if self._varies else 0
        in_turn = (pool[(first + step) % len(pool)] for step in range(len(pool)))
        found = list(islice((shown for identity, shown in in_turn if identity != own), self._count))
        if len(found) < self._count:
            which = f" for {label!r}" * bool(self._same)
            raise InputError(f"task.fewshot.count is {self._count}, but there are only {len(found)} other rows{which}")
        return found


class QuestionSet:
    """Those of a run's shard. Each pass reads and renders them again, and refuses a row that cannot be used."""

    def __init__(self, task: EvaluateConfig, seed: int) -> None:
        self._task, self._templates = task, _Templates(task)
        self._system, self._tools = _compiled(task, "system"), _compiled(task, "tools")
        self._by, self._cluster = _expression("by", task.by), _expression("cluster", task.cluster)
        self._dataset = Dataset("task.data", task.data, seed, self._templates.names)
        self._span = self._dataset.span(task.shard)
        settings = task.fewshot
        self._examples = _Examples(task, settings, seed, self._templates) if settings and settings.count else None

    @property
    def files(self) -> tuple[Path, ...]:
        return self._dataset.location.files + (self._examples.dataset.location.files if self._examples else ())

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[EvalQuestion]:
        return self.starting_at(0)

    def starting_at(self, first: int) -> Iterator[EvalQuestion]:
        for row in self._dataset.rows(self._span[first:]):
            with located(row.origin):
                question = self._question(row)
            yield question

    def _question(self, row: DataRow) -> EvalQuestion:
        parts = self._templates.parts(fields := row.fields)
        examples = self._examples.for_question(parts, row) if self._examples else []
        system = "".join(template.text(fields) for template in self._system)
        records = [self._record(system, examples, prompt) for prompt in parts.prompts]
        for template in self._tools:
            records[0] = PROMPT_RECORD.checked({**records[0], "tools": template.value(fields)})
        key = AnswerKey(parts.target, _label(self._by, fields), _label(self._cluster, fields))
        return EvalQuestion(row.origin, row.id, records, parts.choices, key)

    def _record(self, system: str, examples: list[tuple[str, str]], prompt: Asked) -> Record:
        settings = self._task.fewshot
        messages: list[Message] = [{"role": "system", "content": system}] * bool(system)
        if not isinstance(prompt, str):
            return PROMPT_RECORD.checked({"messages": messages + prompt})
        if settings and settings.as_turns:
            for asked, answer in examples:
                messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer.lstrip(" ")}]
        elif settings:
            prompt = settings.separator.join([*map("".join, examples), prompt])
        if self._task.chat:
            return {"messages": [*messages, {"role": "user", "content": prompt}]}
        return {"prompt": system + _AFTER_SYSTEM + prompt if system else prompt}
