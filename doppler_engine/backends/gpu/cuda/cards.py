"""The NVIDIA cards that CUDA sees, and why they may be of no use."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from doppler_engine.backends.gpu.cuda import compiler
from doppler_engine.backends.gpu.driver import note_start

_OLDEST_ARCHITECTURE = 75  # Turing
_AMPERE = 80


class CudaError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver returned after its status, if any."""
    if result[0]:
        raise CudaError(f"{cu.cuGetErrorString(result[0])[1].decode()} ({result[0].name})")
    return result[-1]


@dataclass(frozen=True)
class CudaCard:
    name: str  # cards of one model are told apart by a number after it
    ordinal: int
    architecture: int  # 90 for compute capability 9.0
    driver: str

    @property
    def model(self) -> str:
        return self.name.partition(" #")[0]

    @property
    def has_tensor_cores(self) -> bool:
        """Of the kinds that our kernels use."""
        return self.architecture >= _AMPERE


def attribute(ordinal: int, name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(key, checked(cu.cuDeviceGet(ordinal)))))


@cache
def usable_cards() -> tuple[list[CudaCard], str]:
    """Those that can run our kernels, newest first. If there are none, the cause and the cure."""
    try:
        major, minor = divmod(checked(cu.cuDriverGetVersion()) // 10, 100)
    except RuntimeError:
        return [], "there is no NVIDIA driver; install one, and start a container with `--gpus all`"
    try:
        needed, _ = compiler.version()
    except RuntimeError:
        return [], "NVRTC cannot be loaded; install doppler-engine[cuda]"
    if major < needed:
        return [], f"the NVIDIA driver is for CUDA {major}.{minor}; update it to one for CUDA {needed}"
    try:
        checked(cu.cuInit(0))
    except CudaError as error:
        return [], f"CUDA cannot start: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    note_start()
    cards, models = [], []
    for ordinal in range(checked(cu.cuDeviceGetCount())):
        name = checked(cu.cuDeviceGetName(256, checked(cu.cuDeviceGet(ordinal))))
        models.append(model := name.partition(b"\0")[0].decode())
        numbered = model if models.count(model) == 1 else f"{model} #{models.count(model)}"
        architecture = 10 * attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") + attribute(
            ordinal, "COMPUTE_CAPABILITY_MINOR"
        )
        cards.append(CudaCard(numbered, ordinal, architecture, f"CUDA {major}.{minor}"))
    usable = sorted(
        (card for card in cards if card.architecture >= _OLDEST_ARCHITECTURE), key=lambda card: -card.architecture
    )
    return usable, f"{', '.join(models)} is older than Turing (compute capability 7.5); use a newer card"
