"""Deciding on the backend and its kernels, and opening them. A GPU's driver is imported only where it may be used."""

import json
import logging
import os
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import psutil

from doppler_engine.backends.interface import Backend, required_features
from doppler_engine.config import sections
from doppler_engine.config.checks import BACKENDS_OF_KERNELS
from doppler_engine.config.load import bundled_choice
from doppler_engine.config.root import Config
from doppler_engine.errors import refuse
from doppler_engine.loading.allocation import (
    Allocation,
    allocate,
    are_gpus_hidden,
    cuda_cards,
    slurm_gpus,
    unusable_nvidia,
)

log = logging.getLogger(__name__)
T = TypeVar("T")
C = TypeVar("C", bound=Config[Any])


@dataclass
class Decisions:
    made: list[dict[str, Any]] = field(default_factory=list)

    def note(self, key: str, value: T, reason: str) -> T:
        self.made.append({"key": key, "value": value, "reason": reason})
        log.info("%s = %s (%s)", key, value if isinstance(value, str) else json.dumps(value), reason)
        return value

    def apply(self, config: C, key: str, value: Any, reason: str) -> C:
        """The config with that value at a dotted key."""
        edited: C = _with_value(config, key, self.note(key, value, reason))
        return edited


def _with_value(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(section, **{name: _with_value(getattr(section, name), rest, value) if rest else value})


if TYPE_CHECKING:
    from doppler_engine.backends.gpu.cuda.cards import CudaCard
    from doppler_engine.backends.gpu.driver import Device
    from doppler_engine.backends.gpu.programs import GpuSettings
    from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter


class LocalRank(NamedTuple):
    """This process among those that share the machine. `auto` gives each its part."""

    number: int
    of: int
    has_reserved_gpu: bool = False  # by its launcher


_FOR_THE_CPU = "For the CPU, use backend=numpy and reserve no GPU, or hide it with CUDA_VISIBLE_DEVICES=-1"
ONLY_RANK = LocalRank(0, 1)


def resolve_device(config: C, decisions: Decisions, rank: LocalRank) -> C:
    """The config with a concrete backend and kernels that the device can run."""
    backend: sections.CpuBackendConfig | sections.WgpuBackendConfig | sections.CudaBackendConfig
    kernels = config.kernels
    if config.backend.name == "wgpu" and config.backend.adapter == "auto":
        check_automatic_adapter(rank)
    if config.backend.name != "auto":
        backend = config.backend
    else:
        name, reason = (
            ("cuda", "for its tensor cores") if config.arithmetic.name == "bfloat16" else automatic_backend(rank)
        )
        backend = bundled_choice("backend", decisions.note("backend", name, reason), sections.BackendConfig)
        if kernels and kernels.name != "auto" and name not in (wanted := BACKENDS_OF_KERNELS[kernels.name]):
            raise refuse("kernels", f"{kernels.name} kernels need backend={wanted[0]}, but `auto` chose {name}")
    if backend.name == "cuda":
        return _with_card(config, backend, decisions, rank)
    if backend.name == "numpy":
        _refuse_idle_gpu(rank, "backend=numpy")
        if backend.threads == "auto":
            reason = "one per usable core" if rank.of == 1 else f"the usable cores, over {rank.of} workers"
            threads = decisions.note("backend.threads", max(1, usable_cores() // rank.of), reason)
            backend = replace(backend, threads=threads)
        return replace(config, backend=backend, kernels=kernels and _cpu_kernels(kernels, decisions))

    adapter = _adapter(backend)
    if backend.adapter == "auto":
        # Only cards of one model, so that it cannot matter which worker gets a job.
        alike = [other for other in adapters() if other.model == adapter.model]
        adapter = alike[rank.number % len(alike)]
    if adapter.is_software:
        _refuse_idle_gpu(rank, adapter.name)
    if backend.adapter != adapter.name:
        reason = "the best adapter" if backend.adapter == "auto" else f"matches {backend.adapter!r}"
        backend = replace(backend, adapter=decisions.note("backend.adapter", adapter.name, f"{reason}: {adapter.kind}"))
    if not kernels:
        return replace(config, backend=backend)
    if kernels.name == "auto":
        choice, reason = ("subgroup", "has") if "subgroup" in adapter.features else ("portable", "lacks")
        kernels = bundled_choice(
            "kernels", decisions.note("kernels", choice, f"the adapter {reason} subgroups"), sections.KernelsConfig
        )
    assert isinstance(kernels, sections.WgslKernelsConfig)
    if lacking := sorted(required_features(kernels) - adapter.features):
        raise refuse(
            "kernels.requires",
            f"{adapter.name} lacks {', '.join(lacking)}; use kernels=portable, with kernels.fma=native",
        )
    return replace(config, backend=backend, kernels=kernels)


def _with_card(config: C, backend: sections.CudaBackendConfig, decisions: Decisions, rank: LocalRank) -> C:
    card = _card(backend)
    if backend.device == "auto":
        alike = [other for other in cuda_cards()[0] if other.model == card.model]
        card = alike[rank.number % len(alike)]
    if backend.device != card.name:
        reason = "the newest card" if backend.device == "auto" else f"matches {backend.device!r}"
        backend = replace(backend, device=decisions.note("backend.device", card.name, reason))
    if config.arithmetic.name == "bfloat16" and not card.has_tensor_cores:
        raise refuse("arithmetic", f"bfloat16 needs Ampere or later, and {card.name} is older; use arithmetic=float32")
    if (kernels := config.kernels) and kernels.name == "auto":
        kernels = bundled_choice(
            "kernels", decisions.note("kernels", "subgroup", "it is a large GPU"), sections.KernelsConfig
        )
    return replace(config, backend=backend, kernels=kernels)


def _cpu_kernels(kernels: sections.KernelsConfig, decisions: Decisions) -> sections.KernelsConfig:
    if kernels.name == "auto":
        obstacle = obstacle_to_compiling()
        choice, reason = ("numpy", f"not compiled ones: {obstacle}") if obstacle else ("compiled", "this CPU runs them")
        kernels = bundled_choice("kernels", decisions.note("kernels", choice, reason), sections.KernelsConfig)
    elif kernels.name == "compiled" and (obstacle := obstacle_to_compiling()):
        raise refuse("kernels", f"compiled kernels cannot run here: {obstacle}; use kernels=numpy")
    if not isinstance(kernels, sections.CompiledKernelsConfig) or kernels.row_tile != "auto":
        return kernels
    from doppler_engine.backends.cpu.llvm.jit import tile_lanes

    reason = "so many fit this CPU's registers"
    return replace(kernels, row_tile=decisions.note("kernels.row_tile", tile_lanes() // 4, reason))


def obstacle_to_compiling() -> str | None:
    if not find_spec("llvmlite"):
        return "llvmlite is not installed"
    from doppler_engine.backends.cpu.llvm.jit import obstacle

    return obstacle()


def open_backend(config: Config[Any]) -> Backend:
    """For a config that `resolve_device` has made concrete. One without kernels asks nothing of the device."""
    plainest = "numpy" if config.backend.name == "numpy" else "portable"
    match config.backend, config.kernels or bundled_choice("kernels", plainest, sections.KernelsConfig):
        case sections.CpuBackendConfig(threads=int(threads)), (
            sections.NumpyKernelsConfig() | sections.CompiledKernelsConfig()
        ) as cpu_kernels:
            from doppler_engine.backends.cpu.backend import CpuBackend

            return CpuBackend(threads, cpu_kernels, config.arithmetic.name)
        case (
            sections.WgpuBackendConfig() | sections.CudaBackendConfig() as settings,
            sections.WgslKernelsConfig() as kernels,
        ):
            from doppler_engine.backends.gpu.backend import GpuBackend
            from doppler_engine.backends.gpu.programs import Gpu

            return GpuBackend(Gpu(_open_device(settings, kernels), settings, kernels, config.arithmetic.name))
    raise ValueError("the config's backend is not resolved")


def _open_device(settings: "GpuSettings", kernels: sections.WgslKernelsConfig) -> "Device":
    from doppler_engine.backends.gpu.driver import refuse_forked

    refuse_forked()
    if settings.name == "cuda":
        card = _card(settings)
        from doppler_engine.backends.gpu.cuda.device import open_card

        return open_card(card)
    from doppler_engine.backends.gpu.wgpu.device import open_device

    return open_device(_adapter(settings), required_features(kernels))


def is_on_this_machine(backend: sections.BackendConfig) -> bool:
    """Whether the GPU that a resolved config names is here."""
    if backend.name == "cuda":
        return backend.device in (card.name for card in cuda_cards()[0])
    return backend.name != "wgpu" or backend.adapter in (adapter.name for adapter in adapters())


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def all_adapters() -> tuple["GpuAdapter", ...]:
    from doppler_engine.backends.gpu.wgpu.adapters import list_adapters

    return list_adapters()


@cache
def allocation() -> Allocation:
    """Decided once, so that an adapter's name means one card for as long as the process lives."""
    return allocate(all_adapters())


def adapters() -> tuple["GpuAdapter", ...]:
    return allocation().adapters


def automatic_backend(rank: LocalRank = ONLY_RANK) -> tuple[str, str]:
    """What `backend=auto` means on this machine, and why."""
    if cuda_cards()[0]:
        return "cuda", "there is an NVIDIA card, and the cuda extra is installed"
    check_automatic_adapter(rank)
    return _without_cuda()


def _without_cuda() -> tuple[str, str]:
    if adapters() and not adapters()[0].is_software:
        return "wgpu", "there is a hardware GPU"
    if limit := allocation().limit:
        return "numpy", f"{limit} leaves no GPU"
    return (
        "numpy",
        "the only WebGPU adapter is software, which is slower" if adapters() else "there is no WebGPU adapter",
    )


def check_automatic_adapter(rank: LocalRank) -> None:
    """`auto` takes no card that may be someone else's, and never the CPU in place of a reserved GPU."""
    unusable, (backend, reason) = unusable_nvidia(all_adapters()), _without_cuda()
    if not allocation().is_certain:
        known = "; ".join(adapter.name for adapter in adapters())
        cure = unusable or "Name yours, as in backend=wgpu backend.adapter=NAME"
        raise refuse("backend", f"`auto` cannot tell which adapter {allocation().limit} means, of: {known}. {cure}")
    if (rank.has_reserved_gpu or slurm_gpus()) and (unusable or backend == "numpy"):
        cause = unusable or f"{reason}. Install the GPU's Vulkan driver"
        raise refuse("backend", f"this job reserved a GPU, but {cause}. {_FOR_THE_CPU}")
    if unusable:
        log.warning("%s", unusable)


def _refuse_idle_gpu(rank: LocalRank, device: str) -> None:
    """A saved config names its backend, so one from a login node would run on the CPU unnoticed."""
    if (rank.has_reserved_gpu or slurm_gpus()) and not are_gpus_hidden():
        problem = f"this job reserved a GPU, but {device} would run on the CPU; add backend=auto"
        raise refuse("backend", f"{problem}. {_FOR_THE_CPU}")


def _adapter(settings: sections.WgpuBackendConfig) -> "GpuAdapter":
    """The adapter with that name, or else the best whose name contains it."""
    if not adapters():
        cure = unusable_nvidia(all_adapters()) or "Install a Vulkan driver"
        cause = f"{limit} leaves no GPU" if (limit := allocation().limit) else f"there is no WebGPU adapter. {cure}"
        raise refuse("backend", f"{cause}; or use backend=numpy")
    wanted = settings.adapter
    matching = [adapter for adapter in adapters() if wanted == "auto" or wanted.lower() in adapter.name.lower()]
    if not matching:
        known = "; ".join(adapter.name for adapter in adapters())
        known += f", under {limit}" if (limit := allocation().limit) else ""
        raise refuse("backend.adapter", f"no adapter matches {wanted!r} (there are: {known}); `auto` takes the best")
    return next((adapter for adapter in matching if adapter.name == wanted), matching[0])


def _card(settings: sections.CudaBackendConfig) -> "CudaCard":
    """The card with that name, or else the newest whose name contains it."""
    cards, obstacle = cuda_cards()
    if not cards:
        raise refuse("backend", f"cuda cannot run here: {obstacle}. Or use backend=auto, with arithmetic=float32")
    wanted = settings.device
    if not (matching := [card for card in cards if wanted == "auto" or wanted.lower() in card.name.lower()]):
        known = "; ".join(card.name for card in cards)
        raise refuse("backend.device", f"no card matches {wanted!r} (there are: {known}); `auto` takes the newest")
    return next((card for card in matching if card.name == wanted), matching[0])
