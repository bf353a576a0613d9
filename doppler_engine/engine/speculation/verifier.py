"""Checking drafts in one step. A drafted token is accepted exactly when the target draws it there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, takewhile

import numpy as np

from doppler_engine.arrays import Words
from doppler_engine.backends.interface import Plan
from doppler_engine.backends.step import NOWHERE, Drafting
from doppler_engine.engine.scheduler import Scheduler
from doppler_engine.engine.sequence import Chunk, ScheduledStep, Sequence, flat
from doppler_engine.engine.speculation.drafters import Draft, Drafter, ModelDrafter, NgramDrafter
from doppler_engine.engine.stats import StepStats
from doppler_engine.loading.model import ResolvedModel


@dataclass(frozen=True)
class _Node:
    """An output of the step. A tree is its last known token, then the chain, then the siblings."""

    token: int
    depth: int
    mask: Words | None
    is_sibling: bool


class Verifier:
    def __init__(self, scheduler: Scheduler, drafter: Drafter, vocabulary: int) -> None:
        self._scheduler = scheduler
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._trees: dict[Sequence, list[_Node]] = {}

    def next_step(self) -> ScheduledStep | None:
        ready, prompts = self._scheduler.select()
        self._scheduler.start(prompts)
        if prompts:
            self._drafter.prefill((scheduled := self._scheduler.build(prompts)).step)
        if not ready:
            return scheduled if prompts else None
        drafts = self._drafter.propose({sequence: stop - sequence.known for sequence, stop in ready})
        self._trees = {sequence: self._tree(sequence, draft) for sequence, draft in drafts.items()}
        chunks = [self._chunk(sequence, tree) for sequence, tree in self._trees.items()]
        scheduled = self._scheduler.build(chunks + prompts)
        nodes = [node for tree in self._trees.values() for node in tree]
        spare_slots = np.full(len(scheduled.step.positions), NOWHERE)
        siblings = scheduled.step.outputs[: len(nodes)][[node.is_sibling for node in nodes]]
        spare_slots[siblings] = np.arange(len(siblings))
        roots = [row for row, node in enumerate(nodes) if not node.depth]
        parents = np.full(len(scheduled.step.outputs), NOWHERE)
        parents[: len(nodes)] = flat(
            [root + node.depth - 1 if node.depth else NOWHERE for node in tree]
            for root, tree in zip(roots, self._trees.values(), strict=True)
        )
        settled = {sequence.slot: sequence.drawn[sequence.settled :] for sequence in self._trees}
        for sequence in self._trees:
            sequence.steps_in_flight += 1
            sequence.settled = len(sequence.drawn)
        masks = {row: node.mask for row, node in enumerate(nodes) if node.mask is not None}
        masks |= {row: mask for row, mask in scheduled.step.masks.items() if row >= len(nodes)}
        step = replace(scheduled.step, masks=masks, drafting=Drafting(parents, spare_slots, settled))
        return replace(scheduled, step=step)

    def _masks_along(self, sequence: Sequence, tokens: list[int]) -> list[Words | None]:
        """One for each token, up to the first that the target could not draw."""
        possible = list(takewhile(lambda token: token < self._vocabulary, tokens))
        return [None] * len(possible) if sequence.mask is None else [*sequence.foresee(possible)]

    def _tree(self, sequence: Sequence, draft: Draft) -> list[_Node]:
        masks = self._masks_along(sequence, draft.chain)
        tree = [_Node(sequence.drawn[-1], 0, sequence.mask, False)]
        tree += [_Node(token, depth, mask, False) for depth, token, mask in zip(count(1), draft.chain, masks)]
        for depth, siblings in enumerate(draft.siblings[: len(tree)], start=1):
            for token in siblings:
                masks = self._masks_along(sequence, [*draft.chain[: depth - 1], token])
                tree += [_Node(token, depth, mask, True) for mask in masks[depth - 1 :]]
        return tree

    def _chunk(self, sequence: Sequence, tree: list[_Node]) -> Chunk:
        """An accepted sibling is not in its place in the cache, so it comes again, ahead of the tree."""
        again = range(sequence.scheduled, sequence.known - 1)
        first_state = self._scheduler.capacity.own_state(sequence.slot, 0)
        positions = [*again, *(sequence.known - 1 + node.depth for node in tree)]
        token_ids = [*sequence.drawn[-1 - len(again) : -1], *(node.token for node in tree)]
        copies = {depth: first_state + depth for depth in range(len(tree) - 1)}
        return Chunk(sequence, positions, token_ids, len(tree), sequence.state, first_state + len(tree) - 1, copies)

    def settle(self, accept: Callable[[int], None], stats: StepStats) -> list[int]:
        """Hand `accept` the outputs along each right line, until its sequence ends. Returns them."""
        rows, root = [], 0
        right: dict[Sequence, int] = {}
        known = {sequence: sequence.known for sequence in self._trees}
        for sequence, tree in self._trees.items():
            index: int | None = 0
            while index is not None and not sequence.has_ended:
                rows.append(root + index)
                stats.accepted_tokens += index > 0
                right[sequence] = tree[index].depth - tree[index].is_sibling
                accept(root + index)
                index = None if sequence.has_ended else _child(sequence, tree, tree[index])
            stats.drafted_tokens += max(node.depth for node in tree)
            root += len(tree)
        right = {sequence: depth for sequence, depth in right.items() if not sequence.has_ended}
        self._drafter.accepted(right)
        for sequence, depth in right.items():
            self._scheduler.advance(
                sequence, known[sequence] + depth, self._scheduler.capacity.own_state(sequence.slot, depth)
            )
        return rows


def _child(sequence: Sequence, tree: list[_Node], parent: _Node) -> int | None:
    """The node for the token just drawn, if it was drafted and has the mask that the sample now asks for."""
    for index, node in enumerate(tree):
        if not parent.is_sibling and (node.depth, node.token) == (parent.depth + 1, sequence.drawn[-1]):
            is_foreseen = node.mask is None or sequence.mask is None or np.array_equal(node.mask, sequence.mask)
            return index if is_foreseen else None
    return None


def verifier_for(model: ResolvedModel, scheduler: Scheduler, plans: list[Plan]) -> Verifier | None:
    settings = model.config.speculative
    if not settings or settings.name == "none":
        return None
    if settings.name == "ngram":
        return Verifier(scheduler, NgramDrafter(settings), model.spec.vocabulary)
    assert model.draft
    drafter = ModelDrafter(plans[1], scheduler, settings.temperature, model.draft.spec.vocabulary)
    return Verifier(scheduler, drafter, model.spec.vocabulary)
