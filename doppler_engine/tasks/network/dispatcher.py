"""Takes many walks forward together, so that all nodes that are ready at the same time run in one batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from doppler_engine.engine.ensembles.sample import EnsembleMember, EnsembleSample
from doppler_engine.engine.sample import Sample
from doppler_engine.errors import InputError
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.requests import Call, CallReply, ExpertReply, GenerateCall, RouteCall, ScoreCall
from doppler_engine.tasks.network.routing import Router
from doppler_engine.tasks.network.runtime import ExpertRuntime, Use
from doppler_engine.tasks.network.samples import Work, work_for
from doppler_engine.tasks.network.walk import Asking, Lines, Walk

# A level waits for its longest sample. This many walks for each slot keep the batch full most of the time.
_WALKS_PER_SLOT = 4

Replies = dict[Call, CallReply | InputError]


class Dispatcher:
    def __init__(self, roster: ExpertSet, rig: ExpertRuntime, remembered: int) -> None:
        """The latest `remembered` replies serve later walks too."""
        self._roster, self._rig = roster, rig
        self._router = Router(roster, rig)
        self._remembered = remembered
        self._replies: Replies = {}

    def run(self, walks: Iterable[Walk]) -> Iterator[Lines | InputError]:
        """For each walk in turn, its lines, or why a node could not take what it was given."""
        source = iter(walks)
        while window := list(islice(source, _WALKS_PER_SLOT * self._roster.config.scheduler.max_batch)):
            errors = self._finish(window)
            yield from (errors.get(walk) or walk.lines() for walk in window)

    def _finish(self, walks: list[Walk]) -> dict[Walk, InputError]:
        errors: dict[Walk, InputError] = {}
        steps = {walk: walk.steps() for walk in walks}
        asked = {walk: next(steps[walk]) for walk in walks}
        while asked:
            replies = self._answer(request for requests in asked.values() for request in requests)
            earlier, asked = asked, {}
            for walk, requests in earlier.items():
                if refusals := [reply for request in requests if isinstance(reply := replies[request], InputError)]:
                    errors[walk] = InputError(f"record {walk.question.id!r}: {refusals[0]}")
                elif (further := _resume(steps[walk], replies)) is not None:
                    asked[walk] = further
        return errors

    def _answer(self, requests: Iterable[Call]) -> Replies:
        wanted, known = dict.fromkeys(requests), self._replies
        replies: Replies = {request: known.pop(request) for request in wanted if request in known}
        new = [request for request in wanted if request not in replies]
        replies.update(self._router.answer([request for request in new if isinstance(request, RouteCall)]).items())
        replies |= self._speak([request for request in new if not isinstance(request, RouteCall)])
        known |= replies
        for oldest in list(islice(known, max(0, len(known) - self._remembered))):
            del known[oldest]
        return replies

    def _speak(self, requests: list[GenerateCall | ScoreCall]) -> Replies:
        replies: Replies = {}
        works: dict[Call, Work] = {}
        agreeing: dict[Call, EnsembleSample] = {}
        alone: defaultdict[Use, list[Sample[Any]]] = defaultdict(list)
        together: defaultdict[int, list[EnsembleSample]] = defaultdict(list)
        for request in requests:
            voice = self._roster.voices[request.voice]
            try:
                work = work_for(self._roster, request)
                if voice.ensemble:
                    voters = [
                        EnsembleMember(self._rig.generator_of(member), prompt, member.setup.adapters.choose(None))
                        for member, prompt in zip(voice.members, work.prompts, strict=True)
                    ]
                    together[voice.vocabulary].append(group := EnsembleSample(work.sample, voice.ensemble, voters))
                    if voice.ensemble.agreement:
                        agreeing[request] = group
                else:
                    use = Use(voice.members[0].model, "generate" if isinstance(request, GenerateCall) else "score")
                    alone[use].append(work.sample)
                works[request] = work
            except InputError as error:
                replies[request] = InputError(f"expert {request.voice}: {error}")
        for use, samples in alone.items():
            list(self._rig.machines[use].batcher.run(samples))
        for vocabulary, groups in together.items():
            self._rig.locksteps[vocabulary].run(groups)
        for asked, work in works.items():
            line = work.line(work.sample.result)
            # A stop token is no part of a result.
            tokens = sum(logprob is not None for logprob in line.logprobs)
            replies[asked] = ExpertReply(line, agreeing[asked].agreements[:tokens] if asked in agreeing else None)
        return replies


def _resume(steps: Asking, replies: Mapping[Call, Any]) -> list[Call] | None:
    try:
        return steps.send(replies)
    except StopIteration:
        return None
