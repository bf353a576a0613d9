"""A relaxation on the GPU. Its kernels read every setting at run time, so a sweep compiles them once."""

import struct
from typing import Any, Literal

import numpy as np

from doppler_engine.arrays import Floats, Words, ceil_div, round_up
from doppler_engine.backends.gpu.backend import GpuBackend
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, working_buffer
from doppler_engine.backends.gpu.programs import Programs
from doppler_engine.backends.gpu.shaders import specialise
from doppler_engine.tasks.energy.relaxation import (
    GROUP_CELLS,
    L2,
    QUAD,
    STORED_AS,
    THREADS,
    L2Rows,
    Progress,
    Quintel,
    Relaxation,
    RelaxationSpec,
    State,
    Stop,
)

_LARGEST = float(np.finfo(np.float32).max)
_NEVER = 0xFFFFFFFF


def _progress_layout(readback_every: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("sums", "<f4", 4),
            ("components", "<f4", 4),
            ("bias_corrections", "<f4", 2),
            ("evaluations", "<u4"),
            ("stop", "<u4"),
            ("best_step", "<u4"),
            ("best_energy", "<f4"),
            ("energies", "<f4", (readback_every,)),
        ]
    )


def settings_words(spec: RelaxationSpec) -> Words:
    """The kernels' settings buffer. A setting that is off gets a value with which it never acts."""
    optimizer, clamp, loop = spec.optimizer, spec.clamp, spec.loop
    adam = (1 - optimizer.beta1, 1 - optimizer.beta2, optimizer.eps) if optimizer.name == "adam" else (0, 0, 0)
    bounds = (clamp.min, clamp.max) if clamp else (0, 0)
    threshold = -_LARGEST if loop.threshold is None else loop.threshold
    stall = (loop.stall.min_decrease, loop.stall.steps) if loop.stall else (0, _NEVER)
    counts = loop.min_steps, loop.max_steps, loop.readback_every, spec.energy.cells
    return _words("<8f6I", *adam, optimizer.step_size, *bounds, threshold, *stall, *counts, 0)


def problem_words(energy: Quintel | L2) -> Words:
    if isinstance(energy, L2):
        return _words("<2fI", energy.scale, energy.mean_factor, len(energy.target))
    targets = energy.count_share, energy.count_remainder, energy.center_target
    return _words("<4f2I3f", *energy.weights, energy.size, energy.flags, *targets)


def _words(layout: str, *values: float) -> Words:
    return np.frombuffer(struct.pack(layout, *values), np.uint32)


_FLOPS_PER_CELL = 32  # roughly, in one kernel
# These dispatches have the same size at every step.
_NO_TOKENS = StepShape(0, 0)

_Program = Literal["step", "row sums"]


class GpuRelaxation(Relaxation):
    def __init__(self, backend: GpuBackend, spec: RelaxationSpec) -> None:
        gpu = backend.gpu
        self._spec, self._device = spec, gpu.device
        self._buffers = _buffers(spec)
        self._programs = Programs(gpu, _programs(spec, self._buffers))
        self.kernel_digests = self._programs.kernel_digests
        self.device_bytes = self._programs.memory.device_bytes
        self._ring: list[Any] = []
        self._queue = gpu.open_queue(())
        try:
            with self._device.errors("making the read-back buffer"):
                self._ring.append(gpu.device.create_readable(self._buffers["progress"].size))
                self._queue = gpu.open_queue(self._ring)
            self._step = self._programs.submissions("step", _NO_TOKENS, is_idle=False)
        except BaseException:
            self.close()
            raise

    def start(self, state: State) -> None:
        self._evaluations = 0
        self._programs.write(self._buffers["state"], _in_quads(state))
        for name in self._buffers.keys() & {"progress", "moments"}:
            self._programs.write(self._buffers[name], np.zeros(self._buffers[name].size, np.uint8))

    def advance(self) -> Progress:
        loop, earlier = self._spec.loop, self._evaluations
        steps, report = min(loop.readback_every, loop.max_steps + 1 - earlier), self._buffers["progress"]
        submissions = [self._queue.prepare(commands) for commands in self._step] * steps
        with self._device.errors("relaxing the state"):
            self._queue.submit((), submissions, [(self._programs.buffers[report], report.size)])
            [progress] = np.frombuffer(self._queue.collect(), _progress_layout(loop.readback_every), count=1)
        self._evaluations = int(progress["evaluations"])
        components = progress["components"][:1] if isinstance(self._spec.energy, L2) else progress["components"]
        return Progress(progress["energies"][: self._evaluations - earlier], components, Stop(int(progress["stop"])))

    def read_state(self) -> State:
        return np.frombuffer(self._read("state"), STORED_AS[self._spec.dtype], self._spec.energy.cells)

    def read_gradient(self) -> Floats:
        return np.frombuffer(self._read("gradient"), np.float32, self._spec.energy.cells)

    def read_row_sums(self) -> Floats:
        self._programs.run("row sums", _NO_TOKENS)
        return np.frombuffer(self._read("row_sums"), np.float32).reshape(-1, 2)

    def _read(self, name: str) -> memoryview:
        return self._programs.read(self._buffers[name])[: self._buffers[name].size]

    def close(self) -> None:
        self._queue.close()
        self._programs.close()
        self._device.destroy(self._ring)
        self._ring.clear()


def _in_quads(values: State) -> State:
    return np.pad(values, (0, -len(values) % QUAD))


def _groups(spec: RelaxationSpec) -> int:
    return ceil_div(spec.energy.cells, GROUP_CELLS)


def _buffers(spec: RelaxationSpec) -> dict[str, BufferSpec]:
    """The relaxation's buffers, by the names under which the kernels bind them."""
    energy, cells = spec.energy, round_up(spec.energy.cells, QUAD)
    progress = _progress_layout(spec.loop.readback_every)
    advice = "use a smaller state or fewer rows, or backend=numpy"
    sizes = {
        "state": np.dtype(STORED_AS[spec.dtype]).itemsize * cells,
        "gradient": 4 * cells,
        "partial_sums": 16 * _groups(spec),
    }
    if spec.optimizer.name == "adam":
        sizes["moments"] = 8 * cells
    if isinstance(energy, L2Rows):
        sizes["row_sums"] = 8 * (energy.cells // len(energy.target))

    def constant(name: str, data: State | Words) -> BufferSpec:
        return BufferSpec(name, "working", data.nbytes, name, advice, lambda: [data])

    return {
        **{name: working_buffer(name, size, advice) for name, size in sizes.items()},
        "progress": working_buffer("progress", progress.itemsize, "lower readback_every"),
        "settings": constant("settings", settings_words(spec)),
        "problem": constant("problem", problem_words(energy)),
        **({"goal": constant("goal", _in_quads(energy.target))} if isinstance(energy, L2) else {}),
    }


def _programs(spec: RelaxationSpec, buffers: dict[str, BufferSpec]) -> dict[_Program, list[Dispatch]]:
    energy, groups = spec.energy, _groups(spec)
    problem = "l2" if isinstance(energy, L2) else "quintel"

    def dispatch(kernel: str, workgroups: int, **parameters: str) -> Dispatch:
        shader = specialise(f"energy/{kernel}", threads=THREADS, dtype=spec.dtype, **parameters)
        bound = {name: buffers[name] for name in shader.bindings}
        return Dispatch(kernel, shader, bound, lambda shape: workgroups, lambda shape: _FLOPS_PER_CELL * energy.cells)

    programs: dict[_Program, list[Dispatch]] = {
        "step": [
            dispatch("eval", groups, problem=problem),
            dispatch("reduce", 1, problem=problem),
            dispatch("gradient", groups, problem=problem),
            dispatch("update", groups, optimizer=spec.optimizer.name),
        ]
    }
    if isinstance(energy, L2Rows):
        programs["row sums"] = [dispatch("rows", energy.cells // len(energy.target), problem=problem)]
    return programs
