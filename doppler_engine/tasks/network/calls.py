"""What a walk asks of an expert, and the engine's request for it. Equal calls get equal replies, so each runs once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from doppler_engine.config.root import shared_fields
from doppler_engine.engine.ensembles.sample import Agreed
from doppler_engine.engine.records import answer_of
from doppler_engine.engine.request import Prompt, PromptOptions, Request, prepare_prompt
from doppler_engine.engine.results import Result, Score
from doppler_engine.engine.scoring import ScoreItem, continued
from doppler_engine.errors import InputError
from doppler_engine.tasks.network.experts import Expert, ExpertSet
from doppler_engine.tasks.network.questions import Question


@dataclass(frozen=True)
class GenerateCall:
    question: Question
    responder: str
    given: str
    temperature: float
    stream: int
    sample: int


@dataclass(frozen=True)
class ScoreCall:
    """Score one of the question's continuations."""

    question: Question
    responder: str
    given: str
    choice: int


@dataclass(frozen=True)
class RouteCall:
    """Compare a text with the embedding of each responder that has one. The reply maps their names to cosines."""

    question: Question
    text: str


class ExpertReply(NamedTuple):
    """The reply to a GenerateCall or a ScoreCall."""

    line: Result | Score
    agreements: list[Agreed] | None


Call = GenerateCall | ScoreCall | RouteCall
CallReply = ExpertReply | dict[str, float]


class Work(NamedTuple):
    request: Request
    prompts: list[Prompt]  # of each member
    row: Callable[[Any], Result | Score]  # from the request's result


def work_for(experts: ExpertSet, call: GenerateCall | ScoreCall) -> Work:
    """The engine's request for a call. Building it needs no weights, so it also serves to check the call."""
    members, options = experts.responders[call.responder].members, shared_fields(PromptOptions, experts.task)
    if isinstance(call, ScoreCall):
        return _scoring(members, options, call)
    prompts = [
        prepare_prompt(member.model, options, call.question.put_to(member.config, call.given, options.chat), 0)
        for member in members
    ]
    sampling = replace(members[0].model.sampling, temperature=call.temperature)
    request = Request(replace(prompts[0], stream=call.stream), call.sample, sampling, experts.config.seed)
    return Work(request, prompts, lambda result: result)


def _scoring(members: tuple[Expert, ...], options: PromptOptions, call: ScoreCall) -> Work:
    question, model = call.question, members[0].model
    text, answer = question.continuations[call.choice], answer_of(question.record)
    parts = [_continued(member, options, call) for member in members]
    token_ids, first = parts[0]
    if any(tokens[own:] != token_ids[first:] for tokens, own in parts):
        raise InputError(f"after their different prompts, the members split {text!r} into different tokens")
    is_answer = None if answer is None else call.choice == answer
    item = ScoreItem(question.id, call.choice, text, token_ids, first, is_answer, question.record.get("metadata"))
    prompts = [
        Prompt(question.id, tokens[:own], member.model.adapters.choose(None))
        for member, (tokens, own) in zip(members, parts, strict=True)
    ]
    request = Request(replace(prompts[0], token_ids=token_ids), call.choice, scored=len(token_ids) - first)
    return Work(request, prompts, partial(item.score, model.tokenizer))


def _continued(member: Expert, options: PromptOptions, call: ScoreCall) -> tuple[list[int], int]:
    model, question = member.model, call.question
    record = question.put_to(member.config, call.given, options.chat)
    if options.chat:
        chat = model.chat_encoder(options.chat_date, options.chat_variables, "set task.chat=false")
        encode, context = chat.encode, chat.prompt(record["messages"])
    else:
        encode, context = model.tokenizer.encode_open, record["prompt"]
    if (key := (model.tokenizer, context)) not in question.tokenised:
        question.tokenised[key] = continued(model, encode, context, question.continuations)
    joined, first = question.tokenised[key]
    tokens = joined[call.choice]
    if len(tokens) > (most := model.config.kv_cache.max_seq_len):
        raise InputError(f"context and continuation have {len(tokens)} tokens, more than kv_cache.max_seq_len={most}")
    model.refuse_foreign(tokens)
    return tokens, first
