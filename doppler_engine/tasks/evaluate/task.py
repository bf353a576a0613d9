"""Asking each question: generating an answer to grade, or scoring its choices."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.root import Config, decided
from doppler_engine.config.schema import load_schema
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.records import Record, located
from doppler_engine.engine.request import (
    Prompt,
    PromptOptions,
    Request,
    count_and_warn_of_repeats,
    refuse_unfit,
    rendered_prompt,
)
from doppler_engine.engine.results import Row
from doppler_engine.engine.scoring import continued
from doppler_engine.engine.sizing import Workload
from doppler_engine.engine.tools import tools_of
from doppler_engine.errors import InputError, refuse
from doppler_engine.loading.devices import resolve_device
from doppler_engine.tasks.data.dataset import pinned
from doppler_engine.tasks.evaluate.config import EvaluateConfig
from doppler_engine.tasks.evaluate.graders import grader_named
from doppler_engine.tasks.evaluate.metrics import evaluation_metrics
from doppler_engine.tasks.evaluate.questions import EvalQuestion, QuestionSet, examples_data
from doppler_engine.tasks.evaluate.rows import (
    AnswerKey,
    GradedChoice,
    GradedSample,
    check_target,
    graded_choice,
    graded_sample,
)
from doppler_engine.tasks.metrics import quality_line, speed_notes
from doppler_engine.tasks.task import FinishedRun, InferenceTask, RunContext, Section

log = logging.getLogger(__name__)

_FROM_THE_DATA = ("target", "by", "cluster")
_MOST_PAGES = load_schema("kv_cache.paged.json")["properties"]["num_pages"]["anyOf"][0]["maximum"]
_MOST_PRINTED_GROUPS = 60


class _ChoiceRequests(NamedTuple):
    question: EvalQuestion
    prompts: list[str]
    requests: list[Request]


class EvaluateTask(InferenceTask[EvaluateConfig]):
    row = GradedSample
    headlines = ("accuracy", "accuracy_per_character", "no_answer_rate", "cut_off_rate")
    grading_keys = tuple(f"task.{key}" for key in ("extract", "occurrence", "grader", *_FROM_THE_DATA))

    def __init__(self, config: Config[EvaluateConfig], context: RunContext) -> None:
        super().__init__(config, context)
        task = self.config.task
        self._options = PromptOptions(task.chat, task.chat_date, task.chat_variables, None)
        self._questions = QuestionSet(task, config.seed)
        self.inputs = self._questions.files
        if task.choices is None:
            self._lacks_room, prompts = False, self.expecting(map(self._prompt, self._questions), task.samples)
            self.sample_count = count_and_warn_of_repeats(prompts, self.model.sampling) * task.samples
            if self._lacks_room:
                log.warning("after some prompts, kv_cache.max_seq_len leaves room for less than sampling.max_tokens")
        else:
            self.sample_count, self.workload = 0, Workload()
            for question in self._questions:
                self.sample_count += 1
                for request in self._choice_requests(question).requests:
                    self.workload.add(request.prompt.token_ids)

    def resolve(self, config: Config[EvaluateConfig]) -> Config[EvaluateConfig]:
        task, decisions = config.task, self.context.decisions
        config = pinned(config, "task.data", task.data, decisions)
        if task.fewshot and task.fewshot.count and task.fewshot.source:
            config = pinned(config, "task.fewshot", examples_data(task), decisions)
        elif task.fewshot and task.fewshot.revision == "auto" and not task.fewshot.source:
            config = decisions.apply(config, "task.fewshot.revision", None, "it has no source of its own")
        return super().resolve(self._with_small_pages(config) if task.choices else config)

    def _with_small_pages(self, config: Config[EvaluateConfig]) -> Config[EvaluateConfig]:
        """Only whole pages are shared. On a GPU, keeping account of a page can cost more than computing its tokens."""
        decisions = self.context.decisions
        config = resolve_device(config, decisions, self.context.models.rank)
        cache = config.kv_cache
        if (
            config.backend.name == "numpy"
            and cache
            and cache.name == "paged"
            and cache.prefix_cache
            and cache.page_size > 1
        ):
            config = decisions.apply(config, "kv_cache.page_size", 1, "so that choices share all of their context")
            if cache.num_pages != "auto":
                pages = min(cache.num_pages * cache.page_size, _MOST_PAGES)
                config = decisions.apply(config, "kv_cache.num_pages", pages, "as many tokens")
        return config

    def options(self) -> CoreOptions:
        return super().options() if self.config.task.choices is None else CoreOptions(False, True, 1)

    def _fitted(self, sequences: list[list[int]], room: int, kept: int) -> list[list[int]]:
        """All cut by as many tokens, after any start token, so that `room` more fit. `kept` is the most that may go."""
        for tokens in sequences:
            self.model.refuse_foreign(tokens)
        longest, limit = max(map(len, sequences)), self.model.config.kv_cache.max_seq_len
        if (excess := longest + room - limit) <= 0:
            return sequences
        start = self.model.tokenizer.start_tokens()
        start = start if sequences[0][: len(start)] == start else []
        if not self.config.task.truncate or len(start) + excess >= kept:
            cure = "raise that" + ", or set task.truncate=true" * (not self.config.task.truncate)
            cure += self.model.length_cure(longest + room)
            needed = f"{longest} tokens" + f" and needs room for {room} more" * bool(room)
            raise InputError(f"the question has {needed}, more than kv_cache.max_seq_len={limit}; {cure}")
        return [start + tokens[len(start) + excess :] for tokens in sequences]

    def _prompt(self, question: EvalQuestion) -> Prompt:
        [record], model = question.records, self.model
        with located(question.origin):
            text, tokens = rendered_prompt(model, self._options, record)
            if not tokens:
                raise InputError("the prompt has no tokens")
            room = decided(model.sampling.max_tokens)
            [fitted] = self._fitted([tokens], room if self.config.task.truncate else 1, len(tokens))
            self._lacks_room |= len(fitted) + room > model.config.kv_cache.max_seq_len
            text = text if fitted == tokens else model.tokenizer.decode(fitted)
            prompt = replace(self._bare_prompt(question, fitted), text=text, tools=tools_of(model, record))
            refuse_unfit(model, (Request(prompt, sample) for sample in range(self.config.task.samples)))
            return prompt

    def _bare_prompt(self, question: EvalQuestion, tokens: list[int]) -> Prompt:
        """A probe can take its mean by the field of `task.by`."""
        model, by = self.model, self.config.task.by
        fields = {by.strip("{ }"): question.key.group} if by and self.config.probes else None
        interventions = model.interventions.choose(None)
        return Prompt(question.id, tokens, model.adapters.choose(None), metadata=fields, interventions=interventions)

    def _scored(self, record: Record, choices: list[str]) -> tuple[str, list[tuple[list[int], int]]]:
        """The context, and for each choice its tokens with how many of them are scored."""
        context, tokenizer = rendered_prompt(self.model, self._options, record)[0], self.model.tokenizer
        encode = partial(tokenizer.encode, add_special_tokens=False) if "messages" in record else tokenizer.encode_open
        joined, first = continued(self.model, encode, context, choices)
        fitted = self._fitted(joined, 0, first)
        return context, [(tokens, len(whole) - first) for tokens, whole in zip(fitted, joined, strict=True)]

    def _choice_requests(self, question: EvalQuestion) -> _ChoiceRequests:
        assert question.choices
        parts = [question.choices] if len(question.records) == 1 else [[choice] for choice in question.choices]
        with located(question.origin):
            contexts = list(map(self._scored, question.records, parts))
            requests = [
                Request(self._bare_prompt(question, tokens), index, scored=scored)
                for index, (tokens, scored) in enumerate(each for _, choices in contexts for each in choices)
            ]
            refuse_unfit(self.model, requests)
        return _ChoiceRequests(question, [context for context, _ in contexts], requests)

    def run(self, wanted: range, folder: Path | None) -> Iterator[Row]:
        return self._generated(wanted) if self.config.task.choices is None else self._chosen(wanted)

    def _generated(self, wanted: range) -> Iterator[GradedSample]:
        task = self.config.task
        first, skipped = divmod(wanted.start, task.samples)
        asked = (
            (question, Request(prompt, sample, self.model.sampling, self.config.seed))
            for question in self._questions.starting_at(first)
            for prompt in [self._prompt(question)]
            for sample in range(task.samples)
        )
        behind, ahead = tee(islice(asked, skipped, skipped + len(wanted)))
        for result, (question, _) in zip(self.core.results(request for _, request in ahead), behind, strict=True):
            with located(question.origin):
                row = graded_sample(task, replace(result, metadata=None), question.key)
            yield row

    def _chosen(self, wanted: range) -> Iterator[GradedChoice]:
        behind, ahead = tee(map(self._choice_requests, islice(self._questions.starting_at(wanted.start), len(wanted))))
        scored = self.core.results(request for each in ahead for request in each.requests)
        for question, prompts, requests in behind:
            assert question.choices
            totals = [math.fsum(token.logprob for token in tokens) for tokens in islice(scored, len(requests))]
            prompt = prompts if len(prompts) > 1 else prompts[0]
            yield graded_choice(question.id, prompt, question.choices, totals, question.key)

    @classmethod
    def regraded(cls, run: FinishedRun, config: Config[EvaluateConfig]) -> Iterator[Row]:
        task, before = config.task, run.config.task
        if any(getattr(task, name) != getattr(before, name) for name in _FROM_THE_DATA):
            questions = QuestionSet(task, config.seed)
            run.refuse_other_inputs(questions.files)
            if task.target != before.target:
                for old, new in zip(QuestionSet(before, config.seed), questions, strict=True):
                    if old.records != new.records:
                        raise refuse("task.target", "also changes the examples, so the model must be asked again")
            keys: Iterator[AnswerKey] | None = (each.key for each in questions for _ in range(task.samples))
        else:
            keys = None
        for row in run.results():
            key = next(keys) if keys else AnswerKey(row.target, row.group, row.cluster)
            with located(f"{run.path}, id {row.id!r}"):
                if isinstance(row, GradedChoice):
                    regraded: Row = graded_choice(row.id, row.prompt, row.choices, row.choice_logprobs, key)
                else:
                    check_target(key.target, task.grader)
                    regraded = graded_sample(task, row, key)
            yield regraded

    @classmethod
    def packages(cls, settings: EvaluateConfig) -> dict[str, str]:
        return grader_named(settings.grader).packages if settings.grader else {}

    @classmethod
    def row_class(cls, settings: EvaluateConfig) -> type[Row]:
        return GradedSample if settings.choices is None else GradedChoice

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        return evaluation_metrics(rows)

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        lines = [quality_line(run.metrics, name) for name in _shown(run)]
        for group in run.metrics.get("groups", ())[:_MOST_PRINTED_GROUPS]:
            lines.append(f"  {group['group']}: {quality_line(group, 'accuracy')}, of {group['questions']:,}")
        return lines, speed_notes(run.metrics)

    @classmethod
    def section(cls, run: FinishedRun) -> Section | None:
        content = {"names": _shown(run), "groups": run.metrics.get("groups", ())}
        content["choices"] = [row for row in islice(run.results(), 50) if isinstance(row, GradedChoice)]
        has_content = content["groups"] or content["choices"]
        return Section("Evaluation", Path(__file__).with_name("report.html"), content) if has_content else None


def _shown(run: FinishedRun) -> list[str]:
    """The figures that say something, in the order of metrics.json."""
    metrics = run.metrics
    idle = {"tokens_per_sample", "pass_at_1", *["mean_score"] * (metrics.get("mean_score") == metrics.get("accuracy"))}
    return [name for name in metrics if f"{name}_low" in metrics and name not in idle]
