"""task=energy: L2 relaxation, the Quintel board solver and the energy row head."""

import math
from collections.abc import Callable, Iterable, Iterator

from doppler_engine.config.checks import Fields
from doppler_engine.config.root import TaskSpec
from doppler_engine.errors import Fault
from doppler_engine.tasks.energy.config import EnergyConfig

MAX_CELLS = 4096**2
SYMMETRIES = ("mirror_x", "mirror_y", "diagonal")
_PROBLEM = "task.problem"


def _cells(fields: Fields) -> int:
    if fields[f"{_PROBLEM}.name"] == "l2":
        return int(math.prod(fields[f"{_PROBLEM}.shape"]))
    return int(fields[f"{_PROBLEM}.size"]) ** 2


def _state_fits(fields: Fields) -> Iterator[Fault]:
    if math.prod(fields[f"{_PROBLEM}.shape"]) > MAX_CELLS:
        yield Fault(f"{_PROBLEM}.shape", f"has {_cells(fields):,} cells, and a state holds at most {MAX_CELLS:,}")


def _values_fill_the_state(fields: Fields) -> Iterator[Fault]:
    for key in (f"{_PROBLEM}.initial", *[f"{_PROBLEM}.target"] * (fields[f"{_PROBLEM}.name"] == "l2")):
        if isinstance(values := fields[key], list) and len(values) != _cells(fields):
            yield Fault(key, f"lists {len(values):,} values, but the state has {_cells(fields):,} cells")


def _steps_are_in_order(fields: Fields) -> Iterator[Fault]:
    if fields[f"{_PROBLEM}.loop.min_steps"] > (most := fields[f"{_PROBLEM}.loop.max_steps"]):
        yield Fault(f"{_PROBLEM}.loop.min_steps", f"must be at most max_steps={most}")


def _board_has_an_energy(fields: Fields) -> Iterator[Fault]:
    if (symmetry := fields[f"{_PROBLEM}.symmetry"]) and not any(symmetry[rule] for rule in SYMMETRIES):
        yield Fault(f"{_PROBLEM}.symmetry", "has no rule on, so its weight would do nothing; set it to null")
    if not any(fields[f"{_PROBLEM}.{term}"] for term in ("symmetry", "count", "center", "binarize")):
        yield Fault(f"{_PROBLEM}.symmetry", "is null, as are count, center and binarize; give at least one")


def _board_has_a_center(fields: Fields) -> Iterator[Fault]:
    if fields[f"{_PROBLEM}.center"] and (size := fields[f"{_PROBLEM}.size"]) % 2 == 0:
        yield Fault(f"{_PROBLEM}.center", f"a board of size {size} has no middle cell; use an odd size, or null")


def _count_fits_the_board(fields: Fields) -> Iterator[Fault]:
    if (count := fields[f"{_PROBLEM}.count"]) and (target := count["target"]) != "auto" and target > _cells(fields):
        yield Fault(f"{_PROBLEM}.count.target", f"{target} exceeds the board's {_cells(fields)} cells")


def _clamp_is_usable(fields: Fields) -> Iterator[Fault]:
    key = f"{_PROBLEM}.clamp"
    if (clamp := fields[key]) and clamp["min"] >= clamp["max"]:
        yield Fault(f"{key}.min", f"must be less than max={clamp['max']}")
    elif fields[f"{_PROBLEM}.binarize"] and not (clamp and clamp["min"] >= 0 and clamp["max"] <= 1):
        yield Fault(key, "must lie within [0, 1] while binarize is on: outside, x(1 - x) has no lower bound")


def _descent_is_stable(fields: Fields) -> Iterator[Fault]:
    if fields[f"{_PROBLEM}.optimizer.name"] != "descent":
        return
    key = f"{_PROBLEM}.optimizer.step_size"
    curvature = fields[f"{_PROBLEM}.scale"] if fields[f"{_PROBLEM}.name"] == "l2" else _board_curvature(fields)
    if fields[key] * curvature >= 2:
        yield Fault(
            key,
            f"{fields[key]:g} is unstable: descent needs a step below 2 / L = {2 / curvature:.6g}, "
            f"where L = {curvature:.6g} bounds this energy's curvature",
        )


def _board_curvature(fields: Fields) -> float:
    """Symmetry is flat along the one direction in which count curves, hence the max. Binarize is concave."""
    symmetry, count, center = (fields[f"{_PROBLEM}.{term}"] for term in ("symmetry", "count", "center"))
    of_symmetry = 4 * symmetry["weight"] * sum(symmetry[rule] for rule in SYMMETRIES) if symmetry else 0
    of_count = 2 * count["weight"] * _cells(fields) if count else 0
    return float(max(of_symmetry, of_count) + (2 * center["weight"] if center else 0))


def _row_steps_are_stable(fields: Fields) -> Iterator[Fault]:
    if (step_size := fields[f"{_PROBLEM}.step_size"]) >= 2:
        yield Fault(f"{_PROBLEM}.step_size", f"{step_size:g} is unstable: a row needs a step below 2")


def _of(problems: tuple[str, ...], check: Callable[[Fields], Iterator[Fault]]) -> Callable[[Fields], Iterable[Fault]]:
    return lambda fields: check(fields) if fields[f"{_PROBLEM}.name"] in problems else ()


def _check_input(task: EnergyConfig, open_run: object) -> None:
    if task.problem.name == "row_head":
        from doppler_engine.tasks.energy.row_head import read_input

        read_input(task.problem, task.dtype)


_BOARD_CHECKS = (_board_has_an_energy, _board_has_a_center, _count_fits_the_board, _clamp_is_usable)
SPEC = TaskSpec(
    config=EnergyConfig,
    schema="task.energy.json",
    sections=(),
    task=f"{__name__}.task:EnergyTask",
    paths=("problem.manifest", "problem.data"),
    checks=(
        _of(("l2",), _state_fits),
        *(_of(("l2", "quintel"), check) for check in (_values_fill_the_state, _steps_are_in_order)),
        *(_of(("quintel",), check) for check in _BOARD_CHECKS),
        _of(("l2", "quintel"), _descent_is_stable),
        _of(("row_head",), _row_steps_are_stable),
    ),
    check_input=_check_input,
)
