"""The scheduler against a make-believe device on which each slot holds all the tokens up to its position."""

import random
from collections import deque
from itertools import product

import numpy as np
import pytest

from doppler_engine.backends.capacity import Compression, first_visible
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import LAST_DRAWN, NOWHERE
from doppler_engine.engine.scheduler import Scheduler
from doppler_engine.engine.sequence import Sequence
from doppler_engine.errors import MigrationError, RunError
from tests.support.plans import STOCK, capacity


def sequence(prompt, max_draws, client=None):
    return Sequence(prompt, Sampler(STOCK.sampling, prompt, (0, 0)), max_draws, [], None, client=client)


class MakeBelieve:
    """It checks that each token sees its own history. Some moves of pages fail half-way."""

    def __init__(self, sizes, choose):
        self._sizes, self._choose = sizes, choose
        self._cache, self._states = {}, {}

    def _slots(self, pool, pages):
        for page, place in product(pages.tolist(), range(self._sizes.page_size)):
            if self._choose.random() < 0.01:
                raise RunError("no luck")
            yield pool, page * self._sizes.page_size + place

    def read_pages(self, pool, pages):
        return [self._cache.get(slot) for slot in self._slots(pool, pages)]

    def write_pages(self, pool, pages, saved):
        for slot, content in zip(self._slots(pool, pages), saved, strict=True):
            self._cache[slot] = content

    def run(self, step, tokens, histories):
        for (owner, position), slots in zip(tokens, step.cache_slots(self._sizes).tolist(), strict=True):
            assert all(slot < most for slot, most in zip(slots, self._sizes.paged_slots, strict=True))
            self._cache |= dict.fromkeys(enumerate(slots), histories[owner][: position + 1])
        for (owner, position), (pool, window) in product(tokens, enumerate(self._sizes.pools)):
            for seen in range(first_visible(position, window), position + 1):
                page, place = divmod(seen, self._sizes.page_size)
                slot = step.page_tables[owner.slot, pool, page] * self._sizes.page_size + place
                assert self._cache[pool, slot] == histories[owner][: seen + 1]
        if step.states:
            self._scan(step, tokens, histories)

    def _scan(self, step, tokens, histories):
        written, read = {}, {}
        for (start, stop), source, final in zip(step.spans(), step.states.sources, step.states.finals, strict=True):
            owner, position = tokens[start]
            if position:
                assert self._states[source] == histories[owner][:position]
                read[source] = None if source == final else owner
            for token, slot in [*enumerate(step.states.copies[start:stop], start), (stop - 1, final)]:
                if slot != NOWHERE:
                    assert slot not in written
                    assert slot < self._sizes.states
                    written[slot] = histories[owner][: tokens[token][1] + 1]
        assert not any(read.get(slot) for slot in written), "spans run at the same time"
        self._states |= written


def run_at_random(seed):
    choose = random.Random(seed)
    page_size, has_state = choose.choice([1, 2, 4, 24]), choose.random() < 0.5
    sizes = capacity(
        sequences=choose.randint(1, 5),
        prompt_tokens=choose.randint(1, 12),
        positions=24,
        page_size=page_size,
        pages=24 // page_size * choose.randint(1, 3),
        snapshots=choose.randint(1, 4) * has_state,
        windows=choose.choice([(None,), (None,), (3,), (None, 1), (6, None)]),
        compression=choose.choice([None, Compression(2, "int8", "int8")]),
    )
    device, run_ahead = MakeBelieve(sizes, choose), choose.randint(1, 4)
    scheduler = Scheduler(sizes, seed % 4 > 0, has_state, [device])
    # With so few different prompts, most share a start.
    prompts = [[choose.choice([0] * 9 + [1]) for _ in range(choose.randint(1, 16))] for _ in range(30)]
    histories = {sequence(prompt, choose.randint(1, 24 - len(prompt))): list(prompt) for prompt in prompts}
    wanted = {each: choose.randint(1, each.max_draws) for each in histories}
    for number, each in enumerate(histories):
        each.client = number % (1, 3, 30)[seed % 3]
        scheduler.add(each)

    in_flight, failures = deque(), 0
    while True:
        try:
            scheduled = len(in_flight) < run_ahead and scheduler.next_step()
        except MigrationError:
            failures += 1
            continue
        if scheduled:
            in_flight.append(scheduled)
            step, owners = scheduled.step, {member.slot: member for member in scheduled.members}
            assert len(step.token_ids) <= sizes.tokens
            tokens = [(owners[slot], position) for slot, position in zip(step.sequences, step.positions, strict=True)]
            for index, ((owner, position), token) in enumerate(zip(tokens, step.token_ids, strict=True)):
                assert (position >= len(owner.prompt)) == (index < scheduled.generated) == (token == LAST_DRAWN)
                assert token in (LAST_DRAWN, histories[owner][position])
            device.run(step, tokens, histories)
            for owner, output in zip(scheduled.drawing, step.outputs, strict=True):
                assert tokens[output] == (owner, len(histories[owner]) - 1)
                histories[owner].append(
                    choose.choice([0] * 5 + [1, 2])
                )  # so that later prompts share generated pages too
        elif in_flight:
            oldest = in_flight.popleft()
            for owner in (owner for owner in oldest.drawing if not owner.has_ended):
                owner.drawn.append(histories[owner][owner.known])
                if len(owner.drawn) == wanted[owner]:
                    scheduler.end(owner)
            scheduler.complete(oldest)
        else:
            break

    assert {each: len(each.drawn) for each in histories} == wanted
    assert (sum(scheduler.paging.pages_in_use), scheduler.running, list(scheduler.waiting)) == (0, [], [])
    assert not scheduler.paging.parked
    return scheduler.parkings, failures, scheduler.cached_tokens * has_state


def test_every_token_sees_exactly_its_own_history_and_nothing_leaks():
    parkings, failed_moves, tokens_from_snapshots = np.sum([run_at_random(seed) for seed in range(220)], axis=0)
    assert min(parkings, failed_moves, tokens_from_snapshots) > 20


def test_prompts_that_part_after_a_long_start_compute_it_twice_in_a_recurrent_model():
    scheduler = Scheduler(
        capacity(sequences=8, prompt_tokens=64, positions=128, pages=256, snapshots=9), True, True, []
    )
    for number in range(8):
        scheduler.add(sequence([0] * 100 + [number + 1] * 10, 1))
    while scheduler.next_step():
        pass
    assert (len(scheduler.running), scheduler.cached_tokens) == (8, 6 * 100)


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)])
def test_a_repeated_prompt_computes_only_its_last_page_again(length, cached):
    scheduler = Scheduler(capacity(sequences=2, prompt_tokens=32, positions=16, pages=8), True, False, [])
    for _ in range(2):
        scheduler.add(sequence(list(range(length)), 2))
    assert len(scheduler.next_step().step.token_ids) == 2 * length - cached
    assert scheduler.cached_tokens == cached


def test_a_sliding_layer_holds_no_more_pages_as_the_sequence_grows():
    scheduler = Scheduler(capacity(prompt_tokens=8, positions=400, pages=100, windows=(None, 10)), True, False, [])
    scheduler.add(sequence([1] * 200, 200))
    held = []
    while scheduled := scheduler.next_step():
        scheduler.complete(scheduled)
        held.append(scheduler.paging.pages_in_use)
    assert (held[0][0], held[-1][0]) == (50, 100)
    assert (max(sliding for _, sliding in held[:25]), max(sliding for _, sliding in held[25:])) == (3, 3)


def test_a_prompt_longer_than_the_window_resumes_from_its_last_pages():
    scheduler = Scheduler(capacity(prompt_tokens=8, positions=64, pages=16, windows=(10,)), True, False, [])
    for _ in range(2):
        scheduler.add(each := sequence(list(range(42)), 1))
        while scheduled := scheduler.next_step():
            scheduler.complete(scheduled)
        scheduler.end(each)
    assert scheduler.cached_tokens == 40


def test_a_batch_waits_whole_for_a_constrained_token_while_prompts_run_ahead():
    scheduler = Scheduler(capacity(sequences=2, prompt_tokens=2, pages=2), False, False, [])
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
    scheduler = Scheduler(capacity(), False, False, [])
    scheduler.add(first := sequence([1], 3))
    scheduler.add(second := sequence([2], 1))
    prompt_step, ahead = scheduler.next_step(), scheduler.next_step()
    scheduler.complete(prompt_step)
    scheduler.end(first)
    assert scheduler.next_step() is None
    scheduler.complete(ahead)
    assert scheduler.next_step().members == [second]


def take_step(scheduler):
    scheduled = scheduler.next_step()
    for each in scheduled.drawing:
        each.drawn.append(0)
        if len(each.drawn) == each.max_draws:
            scheduler.end(each)
    scheduler.complete(scheduled)
    return scheduled


@pytest.mark.parametrize(("prompt_tokens", "arrivals"), [(10, 1), (400, 0)], ids=["many short", "one long"])
def test_a_stream_shares_every_step_while_other_clients_prompts_keep_coming(prompt_tokens, arrivals):
    scheduler = Scheduler(capacity(sequences=4, prompt_tokens=8, positions=512, pages=512), False, False, [])
    scheduler.add(stream := sequence([1], 100, "stream"))
    take_step(scheduler)
    scheduler.add(sequence([2] * prompt_tokens, 1, "first"))
    for number in range(40):
        for _ in range(arrivals):
            scheduler.add(sequence([2] * prompt_tokens, 1, number))
        scheduled = take_step(scheduler)
        assert (scheduled.generated, len(scheduled.step.positions)) == (1, 9)
    assert len(stream.drawn) == 41


def test_a_constrained_stream_lets_only_one_step_of_prompts_run_ahead():
    scheduler = Scheduler(capacity(sequences=2, prompt_tokens=8, positions=512, pages=512), False, False, [])
    scheduler.add(stream := sequence([1], 100, "stream"))
    stream.mask = np.array([5], np.uint32)
    take_step(scheduler)
    scheduler.add(sequence([2] * 400, 1, "other"))
    assert [scheduler.next_step().generated for _ in range(2)] == [1, 0]
    assert scheduler.next_step() is None


@pytest.mark.parametrize(("drawn", "cached"), [(6, 4), (7, 8), (11, 12)])
def test_generated_pages_enter_the_prefix_cache(drawn, cached):
    scheduler = Scheduler(capacity(prompt_tokens=32, positions=32, pages=8), True, False, [])
    scheduler.add(first := sequence([1, 1], drawn))
    while not first.has_ended:
        take_step(scheduler)
    scheduler.add(sequence([1, 1] + [0] * 20, 1))
    take_step(scheduler)
    assert scheduler.cached_tokens == cached


def test_a_request_behind_one_with_many_samples_takes_the_next_free_slot_and_starves_none():
    scheduler = Scheduler(capacity(sequences=4, prompt_tokens=64, positions=256, pages=256), False, False, [])
    for number in range(128):
        scheduler.add(sequence([1], 3 + number, "many"))
    take_step(scheduler)
    scheduler.add(short := sequence([2], 1, "short"))
    while not short.drawn:
        take_step(scheduler)
    assert [each.max_draws for each in (*scheduler.running, scheduler.waiting[0])] == [5, 6, 7]
    for number in range(1000):
        scheduler.add(sequence([2], 1, number))
        take_step(scheduler)
    assert sum(each.client == "many" for each in scheduler.waiting) < 100
