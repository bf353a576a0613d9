"""A problem that relaxes one state, and leaves one line and the state's file."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from doppler_engine.engine.results import Row
from doppler_engine.storage import write_bytes
from doppler_engine.tasks.energy.relaxation import State
from doppler_engine.tasks.energy.relaxing import RelaxingTask, Trajectory
from doppler_engine.tasks.energy.results import STATE_FILE, RelaxedState

MOST_LISTED_CELLS = 1024


class SingleStateTask(RelaxingTask):
    sample_count = 1
    outputs = (STATE_FILE,)
    shape: tuple[int, ...]

    def run(self, wanted: range, folder: Path | None) -> Iterator[Row]:
        if not wanted:
            return
        trajectory = self.relax()
        state = self.relaxation.read_state().reshape(self.shape)
        gradient = self.relaxation.read_gradient().reshape(self.shape)
        content = save({"state": state, "gradient": gradient, **self.further_tensors(state)})
        if folder:
            write_bytes(folder / STATE_FILE, content)
        fields = {
            "id": 0,
            "sample": 0,
            "shape": list(self.shape),
            "steps": trajectory.history[-1]["step"],
            "stop_reason": trajectory.stop.name.lower(),
            "energy": trajectory.history[-1]["energy"],
            "history": trajectory.history,
            "state": state.ravel().tolist() if state.size <= MOST_LISTED_CELLS else None,
            "state_summary": _summary(state),
            "state_sha256": hashlib.sha256(content).hexdigest(),
        }
        yield self.line(fields, state, trajectory)

    @abstractmethod
    def further_tensors(self, state: State) -> dict[str, NDArray[Any]]:
        """What the state file holds beside the state and its gradient."""

    @abstractmethod
    def line(self, fields: dict[str, Any], state: State, trajectory: Trajectory) -> RelaxedState:
        """`fields` are those of a `RelaxedState`."""

    def quality(self, results: Iterable[Row]) -> dict[str, Any]:
        [line] = results
        assert isinstance(line, RelaxedState)
        return {"energy": line.energy, "relaxation_steps": line.steps, "stop_reason": line.stop_reason}


def _summary(state: State) -> dict[str, float]:
    wide = state.astype(np.float64)
    return {"min": float(wide.min()), "max": float(wide.max()), "mean": float(wide.mean()), "std": float(wide.std())}
