"""Streams keep moving and requests take turns, counted in the steps of a real server whose sizes are `auto`."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from doppler_engine.engine.core import EngineCore
from tests.support import tiny
from tests.support.marks import thorough
from tests.support.serving import COMPLETIONS, events, read_reply, serving

STREAM = {"prompt": [1, 2, 3], "max_tokens": 60, "stream": True, "logit_bias": {tiny.EOS: -100}}


@pytest.fixture
def steps(monkeypatch):
    """For each step, the prompt length of each sequence in it. Ask for it before `brake`."""
    taken, step = [], EngineCore.step

    def noted(core):
        if scheduled := step(core):
            taken.append([len(sequence.prompt) for sequence in scheduled.members])

    monkeypatch.setattr(EngineCore, "step", noted)
    return taken


@pytest.fixture
def stock_server(tmp_path, steps, brake):
    (folder := tmp_path / "long").mkdir()
    tiny.write_checkpoint(folder, max_position_embeddings=8192, num_hidden_layers=1)
    with serving([f"model.source='{folder}'", "backend=numpy", "backend.threads=1"]) as server:
        yield server
        brake.release()


@pytest.mark.parametrize(("clients", "length", "requests"), [(16, 100, 4), thorough(1, 8000, 1)])
def test_a_stream_gets_a_token_in_every_step_while_prompts_arrive(
    clients, length, requests, stock_server, steps, brake
):
    def ask(client):
        for number in range(requests):
            stock_server.complete(
                prompt=tiny.token_prompt(length, client * requests + number)["token_ids"], max_tokens=1
            )

    brake.steps = 2
    stream = stock_server.begin(COMPLETIONS, STREAM)
    stock_server.wait_for(generated_tokens_total=2)
    with ThreadPoolExecutor(clients) as pool:
        asking = pool.map(ask, range(clients))
        stock_server.wait_for(waiting_samples=clients)
        brake.release()
        list(asking)
    assert events(read_reply(stream)[1])[-1] == "[DONE]"
    own = [number for number, lengths in enumerate(steps) if 3 in lengths]
    assert (len(own), max(after - before for before, after in pairwise(own))) == (60, 1)
    assert sum(length in steps[number] for number in own) >= clients * length / 512


def test_a_request_behind_one_with_128_samples_takes_the_next_free_slot(stock_server, steps, brake):
    brake.steps = 2
    many = stock_server.begin(COMPLETIONS, STREAM | {"n": 128, "max_tokens": 6, "stream": False})
    stock_server.wait_for(running_samples=32, waiting_samples=96, generated_tokens_total=64)
    one = stock_server.begin(COMPLETIONS, {"prompt": [7] * 5, "max_tokens": 1})
    stock_server.wait_for(waiting_samples=97)
    brake.release()
    assert (read_reply(one)[0], len(json.loads(read_reply(many)[1])["choices"])) == (200, 128)
    # The first 32 samples hold every slot for their six steps.
    assert [number for number, lengths in enumerate(steps) if 5 in lengths] == [6]
