"""Which GPUs are this process's to use. Vulkan knows nothing of CUDA_VISIBLE_DEVICES or Slurm, and lists them all."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from doppler_engine.loading.gpu_probe import Cards, probe_cards

if TYPE_CHECKING:
    from doppler_engine.backends.gpu.cuda.cards import CudaCard
    from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
ALLOCATION_VARIABLES = (VISIBLE_DEVICES, "SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_HIDDEN_BY_USER = ("", "-1")
_NO_DEVICES = (*_HIDDEN_BY_USER, "NoDevFiles")  # the last is Slurm's


class Allocation(NamedTuple):
    adapters: tuple["GpuAdapter", ...]  # best first
    limit: str | None  # what hides or may hide others
    is_certain: bool  # if not, some of `adapters` may be other people's


def allocate(found: tuple["GpuAdapter", ...]) -> Allocation:
    hardware = [adapter for adapter in found if not adapter.is_software]
    software = tuple(adapter for adapter in found if adapter.is_software)
    visible = os.environ.get(VISIBLE_DEVICES)
    if not hardware or (visible is None and "SLURM_JOB_ID" not in os.environ):
        return Allocation(found, None, True)
    limit = "Slurm's allocation" if visible is None else f"{VISIBLE_DEVICES}={visible}"
    if not slurm_gpus() if visible is None else visible.strip() in _NO_DEVICES:
        return Allocation(software, limit, True)
    if visible is not None and (cards := probe_cards()):
        own = tuple(_renumbered(_matching(hardware, cards)))
        return Allocation(own + software if own else found, limit, bool(own))
    # Nothing tells the cards apart, so they must all be ours, as they are where a cgroup hides the rest.
    count = sum((adapter.kind, _api(adapter)) == (hardware[0].kind, _api(hardware[0])) for adapter in hardware)
    if visible is None:
        return Allocation(found, limit, count <= slurm_gpus())
    return Allocation(found, limit, set(map(str, range(count))) <= set(map(str.strip, visible.split(","))))


def cuda_cards() -> tuple[list["CudaCard"], str]:
    """Ours, newest first; and if there are none, the cause and the cure. CUDA itself honours its variable."""
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return [], "it needs an extra; install doppler-engine[cuda]"
    from doppler_engine.backends.gpu.cuda.cards import usable_cards

    cards, obstacle = usable_cards()
    if VISIBLE_DEVICES not in os.environ and "SLURM_JOB_ID" in os.environ and len(cards) > slurm_gpus():
        return [], f"Slurm gave this job {slurm_gpus()} of {len(cards)} cards, and no {VISIBLE_DEVICES}; set that"
    return cards, obstacle


def slurm_gpus() -> int:
    """How many Slurm has reserved for this job on this node."""
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return int(count)
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return len(listed.split(",")) if listed else 0


def are_gpus_hidden() -> bool:
    """Whether the user has said that this process is to use none."""
    return os.environ.get(VISIBLE_DEVICES) in _HIDDEN_BY_USER


def unusable_nvidia(found: tuple["GpuAdapter", ...]) -> str | None:
    """Names the NVIDIA cards that CUDA sees and Vulkan does not, with the cure."""
    is_hidden = os.environ.get(VISIBLE_DEVICES) in _NO_DEVICES
    if is_hidden or any(adapter.kind == "discrete GPU" for adapter in found) or not (cards := probe_cards()):
        return None
    usable = {card.uuid for card in cards.vulkan}
    if not (names := dict.fromkeys(card.name for card in cards.cuda if card.uuid not in usable)):
        return None
    return (
        f"{', '.join(names)} cannot be used, since Vulkan does not list it. Install NVIDIA's Vulkan driver and the "
        "loader (libvulkan1); start a container with NVIDIA_DRIVER_CAPABILITIES=all, and install libvulkan1 and "
        "libegl1 in it. Or install doppler-engine[cuda], which needs no Vulkan"
    )


def _api(adapter: "GpuAdapter") -> str:
    return adapter.model.rpartition(" via ")[2]


def _matching(adapters: list["GpuAdapter"], cards: Cards) -> Iterator["GpuAdapter"]:
    """The Vulkan adapters of the cards that CUDA sees. The n-th adapter of a model is Vulkan's n-th card of it."""
    visible = {card.uuid for card in cards.cuda}
    for model in dict.fromkeys(adapter.model for adapter in adapters):
        alike = [adapter for adapter in adapters if adapter.model == model]
        uuids = [card.uuid for card in cards.vulkan if f"{card.name} via Vulkan" == model]
        if len(alike) == len(uuids):
            yield from (adapter for adapter, uuid in zip(alike, uuids, strict=True) if uuid in visible)


def _renumbered(adapters: Iterable["GpuAdapter"]) -> Iterator["GpuAdapter"]:
    """Counted among our own, so that a saved config means our card in the next allocation too."""
    models = []
    for adapter in adapters:
        models.append(model := adapter.model)
        yield replace(adapter, name=model if models.count(model) == 1 else f"{model} #{models.count(model)}")
