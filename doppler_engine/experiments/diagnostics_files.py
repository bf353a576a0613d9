"""What probes and the kernel trace leave in a run folder."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from doppler_engine.experiments.files import write_bytes, write_text, writing
from doppler_engine.experiments.folder import DIAGNOSTICS_VERSION
from doppler_engine.runtime.diagnostics.observer import Observer, TracedStep
from doppler_engine.runtime.diagnostics.probes import Reading

PROBE_RECORDS = "probes.jsonl"
PARTIAL_PROBE_RECORDS = "probes.partial.jsonl"
PROBE_TENSORS = "probes"
TRACE = "trace.json"


class DiagnosticsFiles:
    """A run that fails keeps what was seen so far, which is often the point."""

    def __init__(self, folder: Path, observer: Observer, device: str) -> None:
        self._folder = folder
        self._observer = observer
        self._device = device
        self._sequences = 0
        observer.on_readings = self._add

    def _add(self, names: dict[str, Any], readings: Iterable[Reading]) -> None:
        tensors: dict[str, Any] = {}
        partial = self._folder / PARTIAL_PROBE_RECORDS
        for reading in readings:
            if reading.tap.probe.save == "records":
                with writing(partial), partial.open("a", encoding="utf-8", newline="\n") as file:
                    file.writelines(_lines(names, reading))
            else:
                name = f"{reading.tap.probe.id}.{reading.tap.stage.layer}".removesuffix(".None")
                tensors |= {name: np.ascontiguousarray(reading.values), f"{name}.positions": reading.positions}
        if tensors:
            # One key, since the library writes several in a random order.
            metadata = {"doppler": json.dumps({"format_version": DIAGNOSTICS_VERSION, **names})}
            with writing(folder := self._folder / PROBE_TENSORS):
                folder.mkdir(exist_ok=True)
            write_bytes(folder / f"{self._sequences:06}.safetensors", save(tensors, metadata))
        self._sequences += 1

    def publish(self) -> None:
        if (partial := self._folder / PARTIAL_PROBE_RECORDS).is_file():
            with writing(partial):
                partial.rename(self._folder / PROBE_RECORDS)

    def write_trace(self) -> None:
        if steps := self._observer.trace:
            events = [event for step in steps for event in _events(step, steps[0].timings[0].start)]
            about = {"format_version": DIAGNOSTICS_VERSION, "device": self._device}
            write_text(self._folder / TRACE, json.dumps({"traceEvents": events, "otherData": about}))


def _lines(names: dict[str, Any], reading: Reading) -> Iterator[str]:
    tap = reading.tap
    common = names | {"probe": tap.probe.id, "stage": tap.stage.name, "layer": tap.stage.layer}
    for position, row in zip(reading.positions.tolist(), reading.values.tolist(), strict=True):
        for dim, value in zip(reading.dims, row, strict=True):
            record = common | {"position": position, "dim": dim, "value": value if math.isfinite(value) else str(value)}
            yield json.dumps(record, ensure_ascii=False) + "\n"


def _events(step: TracedStep, origin: int) -> Iterator[dict[str, Any]]:
    """In the Trace Event format, which counts microseconds. Steps are on one track, and their kernels on the next."""

    def event(track: int, name: str, start: int, end: int, **details: Any) -> dict[str, Any]:
        times = {"ts": (start - origin) / 1000, "dur": (end - start) / 1000}
        return {"name": name, "ph": "X", "pid": 1, "tid": track, **times, "args": {"step": step.number, **details}}

    yield event(1, f"{step.token_class} tokens", step.timings[0].start, step.timings[-1].end, tokens=step.tokens)
    for timing in step.timings:
        yield event(2, timing.label, timing.start, timing.end, variant=timing.variant)
