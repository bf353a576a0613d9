"""Shared machines: only our own cards are used, and a reserved one is never passed over for the CPU."""

import pytest

import doppler_engine as de
from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter
from doppler_engine.loading import devices, gpu_probe
from doppler_engine.loading.gpu_probe import Card, Cards
from tests.engine.test_devices import INTEGRATED, SOFTWARE

NAME = "Tesla T4 via Vulkan"
# Each adapter's handle is its card's UUID.
CARDS = [Card("Tesla T4", uuid) for uuid in "abc"]
THREE = tuple(
    GpuAdapter(NAME + number, "discrete GPU", "1", frozenset(), card.uuid)
    for number, card in zip(("", " #2", " #3"), CARDS, strict=True)
)
THROUGH_OPENGL = GpuAdapter("Tesla T4/PCIe/SSE2 via OpenGL", "GPU", "1", frozenset(), "a")
NODE = (*THREE, THROUGH_OPENGL, SOFTWARE)
NO_VULKAN = Cards(CARDS[:1], [])
JOB = {"SLURM_JOB_ID": "7"}


def resolved(*overrides, rank=devices.ONLY_RANK):
    return devices.resolve_device(de.load_config(None, overrides), devices.Decisions(), rank).backend


def card_of(*overrides, **rank):
    return devices._adapter(resolved(*overrides, **rank)).handle


@pytest.mark.parametrize("visible", ["1,2", "GPU-b,GPU-c"])
def test_workers_share_out_only_the_cards_that_cuda_sees(visible, machine):
    machine(NODE, Cards(CARDS[1:], CARDS), CUDA_VISIBLE_DEVICES=visible)
    assert [card_of(rank=devices.LocalRank(number, 3)) for number in range(3)] == ["b", "c", "b"]


def test_a_saved_config_means_our_card_in_any_allocation(machine):
    for card in CARDS:  # inside a job, CUDA's index says nothing of Vulkan's
        machine(NODE, Cards([card], CARDS), CUDA_VISIBLE_DEVICES="0", SLURM_GPUS_ON_NODE="1", **JOB)
        assert (resolved().adapter, card_of("backend=wgpu", f"backend.adapter={NAME}")) == (NAME, card.uuid)
    with pytest.raises(de.ConfigError, match=r"no adapter matches.*under CUDA_VISIBLE_DEVICES=0"):
        resolved("backend=wgpu", "backend.adapter=OpenGL")


@pytest.mark.parametrize("environment", [{"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "-1"}, JOB])
def test_a_process_that_was_given_no_gpu_takes_none(environment, machine):
    machine(THREE, **environment)
    assert (resolved().name, "leaves no GPU" in devices.automatic_backend()[1]) == ("numpy", True)
    with pytest.raises(de.ConfigError, match="leaves no GPU"):
        resolved("backend=wgpu")


@pytest.mark.parametrize(
    ("adapters", "environment"),
    [
        (NODE, {"CUDA_VISIBLE_DEVICES": "2,1,0"}),
        (NODE, JOB | {"SLURM_JOB_GPUS": "4,5,6"}),
        ((THREE[0], THROUGH_OPENGL), {"CUDA_VISIBLE_DEVICES": "0"}),
        (THREE[:1], JOB | {"SLURM_GPUS_ON_NODE": "1"}),
    ],
)
def test_cards_need_no_matching_if_all_are_ours(adapters, environment, machine):
    machine(adapters, **environment)
    assert card_of() == "a"


@pytest.mark.parametrize(
    ("cards", "environment"),
    [
        (None, {"CUDA_VISIBLE_DEVICES": "1"}),
        (Cards([], CARDS), {"CUDA_VISIBLE_DEVICES": "9"}),
        (Cards([Card("Tesla T4 MIG 1g", "m")], CARDS), {"CUDA_VISIBLE_DEVICES": "MIG-m"}),
        (Cards(CARDS[:1], CARDS[:2]), {"CUDA_VISIBLE_DEVICES": "0"}),
        (Cards(CARDS, CARDS), JOB | {"SLURM_STEP_GPUS": "2"}),
    ],
)
def test_auto_does_not_guess(cards, environment, machine, doppler, monkeypatch):
    machine(NODE, cards, **environment)
    for backend in ("auto", "wgpu"):
        with pytest.raises(de.ConfigError, match=r"cannot tell which adapter .* means, of: Tesla.*backend\.adapter="):
            resolved(f"backend={backend}")
    assert card_of("backend=wgpu", "backend.adapter='#3'") == "c"
    monkeypatch.setattr(GpuAdapter, "max_binding_bytes", 2**30)
    assert "backend=auto is refused" in doppler("devices")[1]


@pytest.mark.parametrize("backend", ["auto", "wgpu"])
@pytest.mark.parametrize(
    ("adapters", "cards", "words"),
    [
        ((), None, "there is no WebGPU adapter"),
        ((SOFTWARE,), NO_VULKAN, "Tesla T4 cannot be used.*NVIDIA_DRIVER_CAPABILITIES"),
        ((INTEGRATED,), NO_VULKAN, "Tesla T4 cannot be used"),
    ],
)
def test_a_job_that_reserved_a_gpu_takes_nothing_else(backend, adapters, cards, words, machine):
    machine(adapters, cards, SLURM_GPUS_ON_NODE="1", **JOB)
    with pytest.raises(de.ConfigError, match=f"reserved a GPU, but {words}"):
        resolved(f"backend={backend}")


def test_an_nvidia_card_without_vulkan_is_named(machine, caplog):
    machine((SOFTWARE,), NO_VULKAN)
    assert resolved().name == "numpy"
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("Tesla T4 cannot be used")
    assert "NVIDIA_DRIVER_CAPABILITIES=all" in warning


@pytest.mark.parametrize("overrides", [["backend=numpy"], ["backend=wgpu", f"backend.adapter='{SOFTWARE.name}'"]])
def test_nor_does_a_config_put_such_a_job_on_the_cpu_unless_the_gpu_is_hidden(overrides, machine):
    machine((THREE[0], SOFTWARE), SLURM_GPUS_ON_NODE="1", **JOB)
    de.load_config(None, overrides)  # a stored run still opens
    with pytest.raises(de.ConfigError, match=r"reserved a GPU, but .* would run on the CPU; add backend=auto"):
        resolved(*overrides)
    machine((THREE[0], SOFTWARE), SLURM_GPUS_ON_NODE="1", CUDA_VISIBLE_DEVICES="-1", **JOB)
    assert f"backend={resolved(*overrides).name}" == overrides[0]


def test_the_probe_lists_the_cards_behind_the_vulkan_adapters(adapter):
    if not (models := [each.model for each in devices.all_adapters() if each.model.endswith(" via Vulkan")]):
        pytest.skip("no Vulkan adapter")
    cards = list(gpu_probe.vulkan_cards())
    assert sorted(f"{card.name} via Vulkan" for card in cards) == sorted(models)
    assert all(int(card.uuid, 16) for card in cards)
