"""`doppler devices`: the GPUs and the CPU, what `auto` would choose, and which of them conform."""

import argparse

from doppler_engine.errors import ConfigError, DopplerError
from doppler_engine.loading.allocation import cuda_cards
from doppler_engine.loading.devices import (
    ONLY_RANK,
    Decisions,
    adapters,
    automatic_backend,
    resolve_device,
    usable_cores,
)

_CONFORMS = "conforms"


def run_devices(options: argparse.Namespace) -> bool:
    verdicts = []

    def check(*overrides: str, mended_by: str | None = None) -> None:
        if options.check:
            verdicts.append(_verdict(overrides, mended_by))
            print(f"       {verdicts[-1]}")

    cards, obstacle = cuda_cards()
    for card in cards:
        print(f"cuda   {card.name}")
        print(f"       compute capability {card.architecture / 10}; driver for {card.driver}")
        check("backend=cuda", f"backend.device='{card.name}'")
    if not cards:
        print(f"cuda   none: {obstacle}")
    for adapter in adapters():
        kernels = "subgroup, portable" if "subgroup" in adapter.features else "portable"
        print(f"wgpu   {adapter.name}")
        print(f"       {adapter.kind}; driver {adapter.driver or 'unknown'}")
        print(f"       kernels: {kernels}; largest buffer: {adapter.max_binding_bytes / 2**20:,.0f} MiB")
        cure = "kernels.fma=software" if adapter.features >= {"shader-f64", "shader-int64"} else None
        check("backend=wgpu", f"backend.adapter='{adapter.name}'", mended_by=cure)
    print(f"numpy  the CPU, {usable_cores()} usable cores")
    check("backend=numpy")
    try:
        print("backend=auto chooses {}: {}".format(*automatic_backend()))
    except ConfigError as error:
        print(f"backend=auto is refused: {error.faults[0].problem}")
    return all(verdict == _CONFORMS for verdict in verdicts)


def _verdict(overrides: tuple[str, ...], mended_by: str | None) -> str:
    try:
        if _conforms(*overrides):
            return _CONFORMS
        is_mended = mended_by and _conforms(*overrides, "kernels=portable", mended_by)
    except DopplerError as error:  # the other devices are still worth testing
        return f"cannot run the test: {' '.join(str(error).split())}"
    return "does not conform" + (f", but does with kernels=portable {mended_by}" if is_mended else "")


def _conforms(*overrides: str) -> bool:
    from doppler_engine.loading.conformance import conforms
    from doppler_engine.tasks.registry import load_config

    configs = (load_config(None, [*overrides, f"arithmetic={name}"]) for name in ("float32", "int8"))
    return all(conforms(resolve_device(config, Decisions(), ONLY_RANK)) for config in configs)
