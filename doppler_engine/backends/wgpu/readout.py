"""The end of a step: the kernels that turn logits into a small report, and the reading of that report."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.step import Draws, Step
from doppler_engine.backends.wgpu.program import BufferSpec, Dispatch, padded, working_buffer
from doppler_engine.backends.wgpu.shaders import specialise
from doppler_engine.backends.wgpu.step_layout import StepLayout

Upload = tuple[BufferSpec, int, NDArray[Any]]


class GpuReadout(ABC):
    def __init__(self, vocabulary: int, capacity: Capacity) -> None:
        self._vocabulary = vocabulary
        self._outputs = max(map(capacity.outputs, capacity.token_classes))
        self._top_logprobs = capacity.top_logprobs
        # This follows kernels/fragments/report.wgsl.
        token = [("gap", "<f4"), ("id", "<u4")]
        self._report = np.dtype([("is_finite", "<u4"), ("sum", "<f4"), ("tokens", token, (1 + capacity.top_logprobs,))])
        self.reports = working_buffer("reports", self._outputs * self._report.itemsize, "lower scheduler.max_batch")
        self.last_drawn = working_buffer("last drawn tokens", 4 * capacity.sequences, "lower scheduler.max_batch")

    @abstractmethod
    def dispatches(self, layout: StepLayout, logits: BufferSpec) -> list[Dispatch]: ...

    def uploads(self, step: Step) -> Iterable[Upload]:
        """What these kernels need on the device before the step runs."""
        return ()

    def needs(self, step: Step) -> list[bool]:
        """Whether any of the step's outputs is drawn at random, has top-k, and has top-p."""
        return [False, False, False]

    def read(self, data: bytes, outputs: int) -> Draws:
        reports = np.frombuffer(data, self._report, outputs)
        ids = reports["tokens"]["id"].astype(np.int64)
        with np.errstate(all="ignore"):
            logprobs = reports["tokens"]["gap"] - np.log(reports["sum"].copy())[:, None]
        return Draws(ids[:, 0], logprobs[:, 0], ids[:, 1:], logprobs[:, 1:], reports["is_finite"] != 0)


class ScoringReadout(GpuReadout):
    def dispatches(self, layout: StepLayout, logits: BufferSpec) -> list[Dispatch]:
        sizes = {"vocabulary": self._vocabulary, "stride": padded(self._vocabulary), "top_logprobs": self._top_logprobs}
        buffers = {"batch": layout.buffer, "logits": logits, "reports": self.reports}
        return [
            Dispatch("score", specialise("score", batch=layout.bounds, **sizes), buffers, lambda shape: shape.outputs)
        ]
