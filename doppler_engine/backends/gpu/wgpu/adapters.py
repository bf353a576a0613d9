"""The machine's WebGPU adapters."""

import os
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import wgpu

from doppler_engine.backends.gpu.driver import BUFFER_UNIT, note_start

_KINDS = {"DiscreteGPU": "discrete GPU", "IntegratedGPU": "integrated GPU", "Unknown": "GPU", "CPU": "software"}


@dataclass(frozen=True)
class GpuAdapter:
    name: str
    kind: str
    driver: str
    features: frozenset[str]
    handle: Any = field(compare=False, repr=False)

    @property
    def model(self) -> str:
        """The name that cards of one model share."""
        return self.name.partition(" #")[0]

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    @property
    def max_binding_bytes(self) -> int:
        limit = int(min(self.handle.limits["max-storage-buffer-binding-size"], self.handle.limits["max-buffer-size"]))
        return limit - limit % BUFFER_UNIT


def _handles() -> list[Any]:
    note_start()
    if "XDG_RUNTIME_DIR" in os.environ:
        return list(wgpu.gpu.enumerate_adapters_sync())
    # Drivers look for a Wayland display there, and print errors if it is not set. We need no display.
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        return list(wgpu.gpu.enumerate_adapters_sync())
    finally:
        del os.environ["XDG_RUNTIME_DIR"]


@cache
def list_adapters() -> tuple[GpuAdapter, ...]:
    """Best first. Cards of one model are told apart by a number after the name."""

    def rank(handle: Any) -> tuple[bool, bool, int]:
        kind = handle.info["adapter_type"]
        return (
            kind == "CPU",
            handle.info["backend_type"] == "OpenGL",
            list(_KINDS).index(kind if kind in _KINDS else "Unknown"),
        )

    adapters, names = [], []
    for handle in sorted(_handles(), key=rank):
        info = handle.info
        names.append(name := f"{info['device']} via {info['backend_type']}")
        numbered = name if names.count(name) == 1 else f"{name} #{names.count(name)}"
        kind = _KINDS.get(info["adapter_type"], "GPU")
        adapters.append(GpuAdapter(numbered, kind, info["description"], frozenset(handle.features), handle))
    return tuple(adapters)
