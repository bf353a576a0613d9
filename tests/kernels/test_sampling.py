"""The samplers of both backends, on logits given as an embedding's rows."""

from dataclasses import replace

import numpy as np
import pytest

from doppler_engine.arrays import round_up
from doppler_engine.backends.cpu.rowwise import Math
from doppler_engine.backends.cpu.sampling import gumbel, threefry
from doppler_engine.backends.sampler import Sampler, noise_key
from tests.kernels.cases import embedded
from tests.support.marks import hardware
from tests.support.plans import KERNEL_SETS, STOCK, capacity, compiled, on_gpu, step, tensor
from tests.support.tiny import uniform

BATCH = 32
SMALL_SLICES = replace(KERNEL_SETS["portable"], sampling_slice=16)


@pytest.fixture
def device(backend):
    return STOCK if backend == "backend=numpy" else on_gpu(SMALL_SLICES)


def sampler(seed=0, prompt=(), **settings):
    return Sampler(replace(STOCK.sampling, **settings), prompt, noise_key(seed, prompt, 0, 0))


def draw(device, logits, samplers, steps=1, top_logprobs=0, allowed=()):
    """Each sampler's draws from the same logits, as a list of steps for each batch.

    `allowed` has, for each of the first steps, the tokens that some of the rows are held to.
    """
    graph, x = embedded(tensor(np.array([logits], np.float32)))
    graph.select_outputs("logits", x)
    sizes = capacity(sequences=BATCH, prompt_tokens=BATCH, positions=8, page_size=8, top_logprobs=top_logprobs)
    drawn = []
    with compiled(device, graph.graph(), sizes) as plan:
        for start in range(0, len(samplers), BATCH):
            batch = dict(enumerate(samplers[start : start + BATCH]))
            zeros = [0] * len(batch)
            for position in range(steps):
                plan.submit(
                    step(
                        zeros,
                        [position] * len(batch),
                        list(batch),
                        [[[0]]] * len(batch),
                        {} if position else batch,
                        masks(allowed[position], len(logits)) if position < len(allowed) else {},
                    )
                )
                drawn.append(plan.collect())
    return drawn


def masks(allowed, vocabulary):
    bits = {row: np.isin(np.arange(round_up(vocabulary, 32)), token_ids) for row, token_ids in allowed.items()}
    return {row: np.packbits(row_bits, bitorder="little").view(np.uint32) for row, row_bits in bits.items()}


def tokens(device, logits, samplers, steps=1):
    return np.concatenate([draws.token_ids for draws in draw(device, logits, samplers, steps)]).tolist()


def filtered_distribution(logits, temperature, top_k=None, top_p=None, min_p=None):
    logits = np.asarray(logits, np.float64)
    weights = np.exp((logits - logits.max()) / temperature)
    if top_k:
        weights[logits < np.sort(logits)[-top_k]] = 0
    if top_p:
        mass_above = np.array([weights[logits > logit].sum() for logit in logits])
        weights[mass_above >= top_p * weights.sum()] = 0
    if min_p:
        weights[weights < min_p] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), 0x6B200159),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), 0x1CB996FC),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), 0xC4923A9C),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(key, counter, expected):
    assert threefry(key, *(np.array([word], np.uint32) for word in counter))[0] == expected


def test_the_noise_of_a_seed_never_changes():
    key = noise_key(0, [1, 2, 3], 0, 0)
    assert key == (675743734, 212483341)
    np.testing.assert_allclose(
        gumbel(key, 3, np.arange(3, dtype=np.uint32), Math()), [3.579735, 0.862838, 0.607028], atol=1e-5
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 15, "top_p": 0.6, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["numpy", hardware("wgpu")], indirect=True)
def test_frequencies_over_many_seeds_match_the_filtered_distribution(device, settings):
    logits, count = uniform(4, 40) * 2, 2048
    expected = filtered_distribution(logits, **settings) * count
    found = np.bincount(
        tokens(device, logits, [sampler(seed, **settings) for seed in range(count)]), minlength=len(logits)
    )
    kept = expected > 0
    assert np.flatnonzero(found).tolist() == np.flatnonzero(kept).tolist()
    degrees = kept.sum() - 1
    # Chi-squared, four standard deviations out.
    assert ((found[kept] - expected[kept]) ** 2 / expected[kept]).sum() < degrees + 4 * np.sqrt(2 * degrees)


@pytest.mark.thorough
def test_a_real_vocabulary_gives_the_same_draws_on_both_backends(adapter):
    logits = uniform(5, 151_936) * 3 + uniform(6, 151_936) * 3
    mixes = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.8, "top_p": 0.95},
        {"temperature": 3.0, "top_k": 1000},
        {"temperature": 0.7, "top_k": 50_000, "top_p": 0.3, "min_p": 0.01},
        {"temperature": 1.0, "top_k": 3, "logit_bias": {151_935: 50.0, 0: 50.0}, "frequency_penalty": 1.0},
    ]
    samplers = [sampler(seed, (1, 2), **mix) for seed, mix in enumerate(mixes)]
    allowed = [{}, {}, {}, {0: [151_935], 2: range(0, 151_936, 7), 4: range(70_000, 70_100)}]
    for cpu, gpu in zip(
        *(draw(device, logits, samplers, 4, 20, allowed) for device in (STOCK, on_gpu(KERNEL_SETS["portable"]))),
        strict=True,
    ):
        assert gpu.token_ids.tolist() == cpu.token_ids.tolist()
        assert (
            gpu.top_token_ids.tolist()
            == cpu.top_token_ids.tolist()
            == [np.argsort(-logits, kind="stable")[:20].tolist()] * 6
        )
        np.testing.assert_allclose(gpu.logprobs, cpu.logprobs, atol=1e-5)
        np.testing.assert_allclose(gpu.top_logprobs, cpu.top_logprobs, atol=1e-5)


def forty(**values):
    logits = np.full(40, -5.0)
    for name, value in values.items():
        logits[int(name[1:])] = value
    return logits


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all(device):
    logits = forty(t7=0.0, t18=-0.0, t39=0.0)
    [draws] = draw(device, logits, [sampler()], top_logprobs=5)
    assert draws.token_ids.tolist() == [7]
    assert draws.top_token_ids.tolist() == [[7, 18, 39, 0, 1]]
    for settings in ({"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1.0}):
        assert set(tokens(device, logits, [sampler(seed, temperature=1.0, **settings) for seed in range(BATCH)])) == {
            7,
            18,
            39,
        }


def test_extreme_settings_still_give_the_best_token(device):
    extremes = [{"temperature": 0.0, "top_k": 5}, {"temperature": 1e-8}, {"temperature": 1e-320, "top_p": 0.9}]
    extremes += [{"temperature": 1000.0, "top_p": 1e-9}, {"temperature": 1e-3, "top_k": 10**12}]
    [draws] = draw(device, forty(t21=30_000.0, t3=29_999.0, t9=-1e30), [sampler(**settings) for settings in extremes])
    assert draws.token_ids.tolist() == [21] * 5
    np.testing.assert_allclose(draws.logprobs, -np.log1p(np.exp(-1)), atol=1e-6)


def test_repetition_penalty_counts_the_prompt_and_lowers_negative_logits(device):
    assert tokens(device, forty(t1=-1.0, t2=-1.5), [sampler(prompt=(1,), repetition_penalty=2.0)], 3) == [2, 1, 1]
    assert tokens(device, forty(t1=4.0, t2=3.0), [sampler(prompt=(1,), repetition_penalty=2.0)], 3) == [2, 1, 1]


def test_presence_and_frequency_penalties_count_generated_tokens_only(device):
    logits = forty(t1=4.0, t2=2.5)
    assert tokens(device, logits, [sampler(prompt=(1, 1), presence_penalty=2.0)], 4) == [1, 2, 1, 1]
    assert tokens(device, logits, [sampler(prompt=(1, 1), frequency_penalty=1.0)], 5) == [1, 1, 2, 1, 2]


def test_bias_comes_before_penalties_and_leaves_logprobs_raw(device):
    logits = forty(t1=2.0, t2=-1.0)
    # (-1 + 4.5) / 2 loses to 2. In the other order, -1 * 2 + 4.5 would win.
    [draws] = draw(
        device, logits, [sampler(prompt=(2,), logit_bias={2: bias}, repetition_penalty=2.0) for bias in (6.0, 4.5)]
    )
    assert draws.token_ids.tolist() == [2, 1]
    np.testing.assert_allclose(draws.logprobs, logits[[2, 1]] - np.log(np.exp(logits).sum()), atol=1e-6)


def test_a_mask_acts_before_bias_and_filters_on_its_own_row_and_step(device):
    logits, kept = uniform(4, 40) * 2, [3, 31, 32, 39]
    logits[17] = 1e4
    mixes = [{}, {"temperature": 1000.0}, {"temperature": 1.0, "top_k": 2}, {"temperature": 1.0, "top_k": 30}]
    mixes += [{"temperature": 2.0, "top_p": 0.6}, {"temperature": 1.0, "min_p": 0.5}]
    samplers = [sampler(seed, logit_bias={17: 100.0}, **mixes[seed % len(mixes)]) for seed in range(BATCH)]
    held, free = draw(device, logits, samplers, 2, 1, [dict.fromkeys(range(1, BATCH), kept)])
    # The same draws as if the other tokens were hopeless in the first place.
    expected = tokens(STOCK, np.where(np.isin(np.arange(40), kept), logits, -1e9), samplers)
    assert held.token_ids.tolist() == [17, *expected[1:]]
    assert set(expected) == set(kept)
    np.testing.assert_allclose(held.logprobs, logits[held.token_ids] - 1e4, rtol=1e-6)
    assert (held.top_token_ids == 17).all()
    assert set(free.token_ids[:: len(mixes)].tolist()) == {17}


def test_a_sequence_slot_keeps_nothing_from_its_last_sampler(device):
    used = [sampler(prompt=(1,), repetition_penalty=9.0, logit_bias={5: 20.0})] * BATCH
    assert tokens(device, forty(t1=4.0, t2=3.0), [*used, sampler(repetition_penalty=9.0), sampler()])[BATCH:] == [1, 1]


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_non_finite_logit_is_reported(device, broken):
    [draws] = draw(device, forty(t33=broken), [sampler(), sampler(temperature=1.0, top_p=0.5)], top_logprobs=5)
    assert draws.finite.tolist() == [False, False]
