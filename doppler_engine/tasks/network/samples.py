"""From a request to the sample that a batcher or an ensemble works on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from doppler_engine.config.sections import GenerateConfig
from doppler_engine.engine.prompts import prepare_prompt
from doppler_engine.engine.results import Result, Score
from doppler_engine.engine.sample import Completion, Sample, Window, WindowScore
from doppler_engine.errors import InputError
from doppler_engine.tasks.network.experts import Expert, ExpertSet
from doppler_engine.tasks.network.requests import GenerateCall, ScoreCall
from doppler_engine.tasks.score.task import Item, answer_of, continued, score_of


class Work(NamedTuple):
    sample: Sample[Any]
    prompts: list[list[int]]  # of each member
    line: Callable[[Any], Result | Score]  # from the sample's result


def work_for(roster: ExpertSet, request: GenerateCall | ScoreCall) -> Work:
    """It needs no weights, so it also serves to check a request."""
    members, task = roster.voices[request.voice].members, roster.task.as_generate()
    return _writing(members, task, request) if isinstance(request, GenerateCall) else _rating(members, task, request)


def _writing(members: tuple[Expert, ...], task: GenerateConfig, request: GenerateCall) -> Work:
    prompts = [
        prepare_prompt(member.setup, task, request.question.put_to(member.expert, request.given, task.chat), 0)
        for member in members
    ]
    setup = members[0].setup
    sampling = replace(setup.sampling, temperature=request.temperature)
    setup = replace(setup, config=replace(setup.config, sampling=sampling))
    sample = Completion(setup, replace(prompts[0], stream=request.stream), request.sample)
    return Work(sample, [prompt.token_ids for prompt in prompts], lambda result: result)


def _rating(members: tuple[Expert, ...], task: GenerateConfig, request: ScoreCall) -> Work:
    question, setup = request.question, members[0].setup
    text, answer = question.continuations[request.choice], answer_of(question.record)
    parts = [_continued(member, task, request, text) for member in members]
    token_ids, first_scored = parts[0]
    if any(tokens[first:] != token_ids[first_scored:] for tokens, first in parts):
        raise InputError(f"after their different prompts, the members split {text!r} into different tokens")
    is_answer = None if answer is None else request.choice == answer
    item = Item(question.id, request.choice, text, token_ids, first_scored, is_answer, question.record.get("metadata"))

    def line(window: WindowScore) -> Score:
        return score_of(setup.tokenizer, item, [(window, [])])

    names = {"id": question.id, "sample": request.choice, "window": 0}
    sample = Window(names, token_ids, len(token_ids) - first_scored, setup.adapters.choose(None))
    return Work(sample, [tokens[:first] for tokens, first in parts], line)


def _continued(member: Expert, task: GenerateConfig, request: ScoreCall, text: str) -> tuple[list[int], int]:
    setup, record = member.setup, request.question.put_to(member.expert, request.given, task.chat)
    if task.chat:  # the template writes the start token itself
        start, context = [], setup.template("set task.chat=false").render(record["messages"], task.chat_date)
    else:
        start, context = setup.tokenizer.start_tokens(), record["prompt"]
    tokens, first = continued(
        lambda part: start + setup.tokenizer.encode(part, add_special_tokens=False), context, text
    )
    if first >= len(tokens):
        raise InputError(f"{text!r} leaves no token to score")
    if len(tokens) > (most := setup.config.kv_cache.max_seq_len):
        raise InputError(f"context and continuation have {len(tokens)} tokens, more than kv_cache.max_seq_len={most}")
    setup.refuse_foreign(tokens)
    return tokens, first
