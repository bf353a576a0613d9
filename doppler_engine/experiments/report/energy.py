"""The board, the curve and the ranked rows of task=energy."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from doppler_engine.arrays import ceil_div
from doppler_engine.errors import InputError
from doppler_engine.experiments.report.plots import Plot, curve_plot
from doppler_engine.experiments.store import RESULTS, StoredRun
from doppler_engine.tasks.energy.results import STATE_FILE, RelaxedBoard, RelaxedState, ScoredRow, best_rows

MOST_ROWS = 200
MOST_PIXELS = 128  # along a side
_SHADES = 16


class Picture(NamedTuple):
    title: str
    side: int
    block: int  # cells along the side of a pixel
    strokes: dict[float, str]  # an SVG path for each opacity


class Energy(NamedTuple):
    line: RelaxedState | None
    curve: Plot | None
    pictures: list[Picture]
    rows: list[ScoredRow]


def energy(run: StoredRun) -> Energy:
    if (line := next(run.results(), None)) is None:
        raise InputError(f"{run.path / RESULTS} is empty")
    if not isinstance(line, RelaxedState):
        return Energy(None, None, [], best_rows(run.results(), MOST_ROWS))
    curve = curve_plot("energy", "step", {"energy": [(point["step"], point["energy"]) for point in line.history]})
    return Energy(line, curve, _pictures(run) if isinstance(line, RelaxedBoard) else [], [])


def _pictures(run: StoredRun) -> list[Picture]:
    try:
        tensors = load_file(run.path / STATE_FILE)
        return [picture("rounded board", tensors["board"]), picture("state, from 0 to 1", tensors["state"])]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot read the board from {run.path / STATE_FILE}: {error}") from error


def picture(title: str, cells: NDArray[Any]) -> Picture:
    """A large board is shown as the means of square blocks."""
    block = ceil_div(len(cells), MOST_PIXELS)
    starts = np.arange(0, len(cells), block)
    widths = np.diff(starts, append=len(cells))
    sums = np.add.reduceat(np.add.reduceat(cells.astype(np.float64).clip(0, 1), starts, axis=0), starts, axis=1)
    strokes: dict[float, str] = {}
    for y, row in enumerate((np.rint(sums / np.outer(widths, widths) * _SHADES) / _SHADES).tolist()):
        x = 0
        for opacity, alike in groupby(row):
            length = len(list(alike))
            if opacity:
                strokes[opacity] = strokes.get(opacity, "") + f"M{x} {y}.5h{length}"
            x += length
    return Picture(title, len(starts), block, strokes)
