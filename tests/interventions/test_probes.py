"""Probes in a call from Python, and the logit lens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.engine.api import parts_of
from tests.support import tiny
from tests.support.interventions import entry, override
from tests.support.probes import probe

LENS = probe("layer_out", id="lens", save={"top_tokens": 3, "token": None})


@pytest.fixture
def engine(configure):
    with de.Engine(configure("sampling.max_tokens=4", "sampling.stop_token_ids=[]")) as engine:
        yield engine


def test_a_call_returns_the_arrays_that_a_run_saves(engine, configure):
    wanted = [probe("attn_out", positions="generated", dims={"heads": [4, 1]}), probe("logits", positions=[-1]), LENS]
    engine.generate(["abc" * 9])  # which fills the prefix cache
    [result] = engine.generate(["abc" * 9], probes=wanted)
    settings = ["sampling.max_tokens=4", "sampling.stop_token_ids=[]", tiny.write_records(["abc" * 9])]
    run = de.run(configure(*settings, override("diagnostics.probes", wanted)))
    np.testing.assert_equal(dict(result.probes), load_file(run.dir / "probes" / "000000.safetensors"))
    assert result.probes["attn_out.1"].shape == (3, 24)
    assert result.probes["attn_out.1.positions"].tolist() == [28, 29, 30]
    assert [result] == list(run.results) == (plain := engine.generate(["abc" * 9]))
    assert not plain[0].probes
    assert not parts_of(engine)[0].observer.graph.readback_width


def test_entries_apply_in_order_and_before_a_probe_reads(engine):
    unsaved = {key: value for key, value in probe("layer_out", layers=[0]).items() if key != "save"}
    ones, doubled = entry("replace", dims=[0], source=[1.0]), entry("scale", scale=2)
    for entries, expected in (([ones, doubled], 2), ([doubled, ones], 1)):
        [score] = engine.score(["abc"], interventions=entries, probes=[unsaved])
        assert score.probes["layer_out.0"][:, 0].tolist() == [expected] * 3


def test_the_lens_at_the_last_layer_is_the_models_own_prediction(backend, configure):
    with de.Engine(configure(backend, "sampling.top_logprobs=3", "sampling.stop_token_ids=[]")) as engine:
        [result] = engine.generate([tiny.token_prompt(70)], probes=[LENS], max_tokens=3)
    seen = {key.removeprefix("lens.1."): array.tolist() for key, array in result.probes.items()}
    assert seen["token_ids"] == result.prompt_token_ids[1:] + result.token_ids
    assert seen["logprobs"][-3:] == result.logprobs != seen["lens.0.logprobs"][-3:]
    assert seen["top_token_ids"][-3:] == [[each["token_id"] for each in top] for top in result.top_logprobs]


def test_threads_with_different_probes_and_interventions_each_get_their_own(engine):
    def call(number):
        settings = {
            "probes": [probe("ffn_act", dims=[number])] * (number % 2),
            "interventions": [entry("scale", layers=[number % 2], scale=number)],
        }
        results = engine.generate(["a", "bc"], **settings)
        return results, [{key: array.tolist() for key, array in each.probes.items()} for each in results]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == list(map(call, range(4)))


def test_a_bad_argument_is_refused_and_the_next_call_works(engine):
    expected, rows = engine.generate(["abc"]), tiny.uniform(0, 3, 72)
    refused = {
        "probes.0.layers: layer 5": {"probes": [probe("layer_out", layers=[5])]},
        "probes.0.save: is for the files": {"probes": [probe("layer_out", save="records")]},
        "probes: must be a list": {"probes": probe("layer_out")},
        "probes.0.stage: a lens reads the residual": {"probes": [LENS | {"stage": "ffn_act"}]},
        "'ab' is 2 tokens": {"probes": [LENS | {"save": {"top_tokens": 1, "token": "ab"}}]},
        "interventions: must be a list": {"interventions": entry("zero")},
        "interventions.0: must be a mapping": {"interventions": ["zero"]},
        "3 rows for 4 positions": {"interventions": [entry("replace", source=rows)]},
        "an array of numbers": {"interventions": [entry("replace", source=["a"])]},
        "nothing for layer 0": {"interventions": [entry("replace", source={1: rows[0]})]},
        "has a NaN": {"interventions": [entry("replace", positions=[0, 1, 2], source=rows * np.inf)]},
    }
    for message, settings in refused.items():
        with pytest.raises(de.InputError, match=message):
            engine.generate(["abc"], **settings)
    with pytest.raises(de.RunError, match="check the weights and the interventions"):
        engine.generate(["abc"], interventions=[entry("scale", "logits", None, scale=3e38)])
    assert engine.generate(["abc"]) == expected
