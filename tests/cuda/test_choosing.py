"""When `auto` takes CUDA, and what is said where it cannot run."""

from types import SimpleNamespace

import pytest

import doppler_engine as de
from doppler_engine.loading import allocation, devices
from tests.engine.test_devices import DISCRETE


def card(name, has_tensor_cores=True):
    return SimpleNamespace(name=name, model=name.partition(" #")[0], has_tensor_cores=has_tensor_cores)


def resolved(*overrides, rank=devices.ONLY_RANK):
    return devices.resolve_device(de.load_config(None, overrides), devices.Decisions(), rank)


def test_auto_prefers_cuda_and_workers_share_out_its_cards(machine):
    machine((DISCRETE,), cuda=[card("H100"), card("H100 #2"), card("T4", False)])
    assert [resolved(rank=devices.LocalRank(number, 3)).backend.device for number in range(3)] == [
        "H100",
        "H100 #2",
        "H100",
    ]
    assert resolved("backend=cuda", "backend.device=t4").backend.device == "T4"


@pytest.mark.parametrize(
    ("cuda", "overrides", "words"),
    [
        ([], ["arithmetic=bfloat16"], "cuda cannot run here"),
        ([card("T4", False)], ["arithmetic=bfloat16"], "needs Ampere or later.*use arithmetic=float32"),
        ([card("H100")], ["arithmetic=bfloat16", "backend=wgpu"], "use backend=cuda"),
        ([card("H100")], ["backend=cuda", "backend.device=A100"], "there are: H100"),
        ([card("H100")], ["backend=cuda", "backend.tensor_product.0.warp_rows=64"], "multiple of warp_rows"),
        ([card("H100")], ["task=energy", "arithmetic=bfloat16"], "no effect on this task"),
    ],
)
def test_nothing_falls_back(cuda, overrides, words, machine):
    machine((DISCRETE,), cuda=cuda)
    with pytest.raises(de.ConfigError, match=words):
        resolved(*overrides)


def test_without_the_extra_the_cure_is_named(monkeypatch):
    monkeypatch.setattr(allocation, "find_spec", lambda name: None)
    with pytest.raises(de.ConfigError, match=r"install doppler-engine\[cuda\]"):
        resolved("backend=cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("driver", "capability", "environment", "words"),
    [
        (12040, 9, {}, r"driver is for CUDA 12\.4; update it to one for CUDA 13"),
        (13000, 6, {}, "Old Card is older than Turing"),
        (13000, 9, {"SLURM_JOB_ID": "7"}, "Slurm gave this job 0 of 1 cards"),
    ],
)
def test_an_old_driver_an_old_card_and_one_that_is_not_ours_are_refused(
    driver, capability, environment, words, monkeypatch
):
    from doppler_engine.backends.gpu.cuda import cards

    answers = {"cuDriverGetVersion": driver, "cuInit": 0, "cuDeviceGetCount": 1, "cuDeviceGet": 0}
    for name, answer in (answers | {"cuDeviceGetName": b"Old Card\0", "cuDeviceGetAttribute": capability}).items():
        monkeypatch.setattr(cards.cu, name, lambda *arguments, answer=answer: (0, answer))
    monkeypatch.setattr(cards, "usable_cards", cards.usable_cards.__wrapped__)
    monkeypatch.setattr(cards, "note_start", lambda: None)
    monkeypatch.delenv(allocation.VISIBLE_DEVICES, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(de.ConfigError, match=words):
        resolved("backend=cuda")
