"""The scheduler against a make-believe cache in which each slot holds all the tokens up to its position."""

import random
from collections import deque
from itertools import product

import numpy as np
import pytest

from doppler_engine.backends.capacity import first_visible
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import LAST_DRAWN
from doppler_engine.runtime.scheduler import Scheduler, Sequence
from tests.support.plans import STOCK, capacity


def sequence(prompt, max_draws):
    return Sequence(prompt, Sampler(STOCK.sampling, prompt, (0, 0)), max_draws, [])


@pytest.mark.parametrize("seed", range(80))
def test_every_token_sees_exactly_its_own_history_and_nothing_leaks(seed):
    choose = random.Random(seed)
    page_size = choose.choice([1, 2, 4, 24])
    sizes = capacity(
        sequences=choose.randint(1, 5),
        prompt_tokens=choose.randint(1, 12),
        positions=24,
        page_size=page_size,
        pages=24 // page_size * choose.randint(1, 3),
        windows=choose.choice([(None,), (3,), (None, 1), (6, None)]),
    )
    scheduler, run_ahead = Scheduler(sizes, prefix_cache=seed % 4 > 0), choose.randint(1, 4)
    # With so few different prompts, most share a start.
    sequences = [
        sequence([choose.choice([0] * 9 + [1]) for _ in range(choose.randint(1, 16))], choose.randint(1, 8))
        for _ in range(30)
    ]
    histories = {each: list(each.prompt) for each in sequences}
    wanted = {each: choose.randint(1, each.max_draws) for each in sequences}
    received = dict.fromkeys(sequences, 0)
    for each in sequences:
        scheduler.add(each)

    cache, in_flight = {}, deque()
    while True:
        while len(in_flight) < run_ahead and (scheduled := scheduler.next_step()):
            in_flight.append(scheduled)
            step, owners = scheduled.step, {member.slot: member for member in scheduled.members}
            assert len(step.token_ids) <= sizes.tokens(step.token_class)
            tokens = [(owners[slot], position) for slot, position in zip(step.sequences, step.positions, strict=True)]
            for (owner, position), token, slots in zip(
                tokens, step.token_ids, step.cache_slots(page_size), strict=True
            ):
                assert (position >= len(owner.prompt)) == (step.token_class == "generated") == (token == LAST_DRAWN)
                assert token in (LAST_DRAWN, histories[owner][position])
                cache |= dict.fromkeys(enumerate(slots), histories[owner][: position + 1])
            for (owner, position), (pool, window) in product(tokens, enumerate(sizes.windows)):
                for seen in range(first_visible(position, window), position + 1):
                    slot = step.page_tables[owner.slot, pool, seen // page_size] * page_size + seen % page_size
                    assert cache[pool, slot] == histories[owner][: seen + 1]
            for owner, output in zip(scheduled.drawing, step.outputs, strict=True):
                assert tokens[output] == (owner, len(histories[owner]) - 1)
                histories[owner].append(choose.randint(2, 10**6))
        if not in_flight:
            break
        scheduler.complete(oldest := in_flight.popleft())
        for owner in oldest.drawing:
            received[owner] += not owner.has_ended
            if received[owner] == wanted[owner]:
                scheduler.end(owner)

    assert received == wanted
    assert (sum(scheduler.paging.pages_in_use), scheduler.running, list(scheduler.waiting)) == (0, [], [])


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)])
def test_a_repeated_prompt_computes_only_its_last_page_again(length, cached):
    scheduler = Scheduler(capacity(sequences=2, prompt_tokens=32, positions=16, pages=8), prefix_cache=True)
    for _ in range(2):
        scheduler.add(sequence(list(range(length)), 2))
    assert len(scheduler.next_step().step.token_ids) == 2 * length - cached
    assert scheduler.cached_tokens == cached


def test_a_sliding_layer_holds_no_more_pages_as_the_sequence_grows():
    scheduler = Scheduler(capacity(prompt_tokens=8, positions=400, pages=100, windows=(None, 10)), prefix_cache=True)
    scheduler.add(sequence([1] * 200, 200))
    held = []
    while scheduled := scheduler.next_step():
        scheduler.complete(scheduled)
        held.append(scheduler.paging.pages_in_use)
    assert {full for full, _ in held} == {100}
    assert (max(sliding for _, sliding in held[:25]), max(sliding for _, sliding in held[25:])) == (5, 4)


def test_a_prompt_longer_than_the_window_resumes_from_its_last_pages():
    scheduler = Scheduler(capacity(prompt_tokens=8, positions=64, pages=16, windows=(10,)), prefix_cache=True)
    for _ in range(2):
        scheduler.add(each := sequence(list(range(42)), 1))
        while scheduled := scheduler.next_step():
            scheduler.complete(scheduled)
        scheduler.end(each)
    assert scheduler.cached_tokens == 40


def test_a_batch_waits_whole_for_a_constrained_token_while_prompts_run_ahead():
    scheduler = Scheduler(capacity(sequences=2, prompt_tokens=2, pages=2), prefix_cache=False)
    scheduler.add(free := sequence([1, 1], 3))
    scheduler.add(held := sequence([2, 2], 3))
    held.mask = np.array([5], np.uint32)
    first, second = scheduler.next_step(), scheduler.next_step()
    assert (first.step.masks, second.step.masks) == ({}, {0: held.mask})
    scheduler.complete(first)
    assert scheduler.next_step() is None
    scheduler.complete(second)
    held.mask = np.array([6], np.uint32)
    third = scheduler.next_step()
    assert (third.drawing, third.step.masks, scheduler.next_step()) == ([free, held], {1: held.mask}, None)


def test_pages_stay_taken_until_the_steps_in_flight_have_ended():
    scheduler = Scheduler(capacity(), prefix_cache=False)
    scheduler.add(first := sequence([1], 3))
    scheduler.add(second := sequence([2], 1))
    prompt_step, ahead = scheduler.next_step(), scheduler.next_step()
    scheduler.complete(prompt_step)
    scheduler.end(first)
    assert scheduler.next_step() is None
    scheduler.complete(ahead)
    assert scheduler.next_step().members == [second]
