"""What probes and the kernel trace leave in a run folder."""

import hashlib
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.probe_tensors import PROBE_MEANS, ProbeMeans, probe_tensor_file
from doppler_engine.engine.probes.observer import Observer, TracedStep
from doppler_engine.engine.probes.probes import Caught, Reading
from doppler_engine.experiments import store
from doppler_engine.storage import version_of, write_bytes, write_text, writing

log = logging.getLogger(__name__)


class _ProbeSink(ABC):
    """Turns each sample's readings into bytes."""

    def __init__(self, observer: Observer | None) -> None:
        self._caught: dict[str, int] = {}
        self._means = ProbeMeans()
        if observer:
            observer.on_readings = self._add

    def _add(self, caught: Caught) -> None:
        for reading in caught.readings:
            probe = reading.tap.probe
            self._caught[probe.id] = self._caught.get(probe.id, 0) + len(reading.positions)
            if probe.save == "records":
                self._add_records(line.encode() for line in _lines(caught.names, reading))
        if (file := caught.file()).tensors:
            self._means.add(file)
            self._add_tensors(file.encoded())

    @abstractmethod
    def _add_records(self, lines: Iterable[bytes]) -> None: ...

    @abstractmethod
    def _add_tensors(self, content: bytes) -> None: ...


class ProbeDigest(_ProbeSink):
    """The receipt's `probes_sha256`, with nothing written."""

    def __init__(self, observer: Observer | None) -> None:
        super().__init__(observer)
        self._records = hashlib.sha256()
        self._has_records = False
        self._tensor_digests: list[str] = []

    def _add_records(self, lines: Iterable[bytes]) -> None:
        self._has_records = True
        for line in lines:
            self._records.update(line)

    def _add_tensors(self, content: bytes) -> None:
        self._tensor_digests.append(hashlib.sha256(content).hexdigest())

    def sha256(self) -> str | None:
        means = [hashlib.sha256(content).hexdigest()] if (content := self._means.encoded()) else []
        return store.joint_sha256([self._records.hexdigest()] * self._has_records + self._tensor_digests + means)


class DiagnosticsFiles(_ProbeSink):
    """A run that fails keeps what was seen so far, which is often the point."""

    def __init__(self, folder: Path, observer: Observer | None, device: str) -> None:
        super().__init__(observer)
        self._folder = folder
        self._observer = observer
        self._device = device
        self._tensor_files = 0

    def _add_records(self, lines: Iterable[bytes]) -> None:
        with writing(partial := self._folder / store.PARTIAL_PROBE_RECORDS), partial.open("ab") as file:
            file.writelines(lines)

    def _add_tensors(self, content: bytes) -> None:
        with writing(path := probe_tensor_file(self._folder, self._tensor_files)):
            path.parent.mkdir(exist_ok=True)
        write_bytes(path, content)
        self._tensor_files += 1

    def publish(self) -> None:
        for name in (name for name, positions in self._caught.items() if not positions):
            log.warning("the probe %s caught nothing: no sample computed its stage at those positions", name)
        if means := self._means.encoded():
            write_bytes(self._folder / PROBE_MEANS, means)
        if (partial := self._folder / store.PARTIAL_PROBE_RECORDS).is_file():
            with writing(partial):
                partial.rename(self._folder / store.PROBE_RECORDS)

    def write_trace(self) -> None:
        if self._observer and (steps := self._observer.trace):
            events = [event for step in steps for event in _events(step, steps[0].timings[0].start)]
            about = {"format_version": version_of("diagnostics"), "device": self._device}
            write_text(self._folder / store.TRACE, json.dumps({"traceEvents": events, "otherData": about}))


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

    yield event(1, f"{step.kind} tokens", step.timings[0].start, step.timings[-1].end, tokens=step.tokens)
    for timing in step.timings:
        yield event(2, timing.label, timing.start, timing.end, variant=timing.variant)
