"""What `doppler run` shows at the end of task=energy."""

from doppler_engine.experiments.run import Run
from doppler_engine.tasks.energy.results import STATE_FILE, RelaxedBoard, ScoredRow, best_rows

_ROWS_SHOWN = 10


def print_energy_run(run: Run) -> None:
    line = run.results[0]
    if isinstance(line, ScoredRow):
        for row in best_rows(run.results, _ROWS_SHOWN):
            print(f"{row.rank}. {row.id}: score {row.score:.6g}, energy {row.energy:.6g}")
        if (others := len(run.results) - _ROWS_SHOWN) > 0:
            print(f"and {others:,} more in results.jsonl")
        return
    if isinstance(line, RelaxedBoard):
        for cells in line.board or ():
            print(" ".join(".#"[int(cell)] for cell in cells))
        print(f"{line.filled_cells:,} filled" + ("" if line.board else f"; the board is in {STATE_FILE}"))
        for rule, holds in line.rules.items():
            print(f"{rule}: {'satisfied' if holds else 'not satisfied'}")
    print(f"energy {line.energy:.6g} after {line.steps:,} steps ({line.stop_reason})")
