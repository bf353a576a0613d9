"""What `doppler run` shows while it runs."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from doppler_engine.artifacts.adapters.sources import TRAINED_FOLDER
from doppler_engine.config.root import Config
from doppler_engine.engine.results import Result, Row, StructuredResult, TrainingStep
from doppler_engine.experiments.run import Run, Watcher
from doppler_engine.experiments.store import probes_of
from doppler_engine.tasks.energy.results import STATE_FILE, RelaxedBoard, ScoredRow, best_rows


class RunDisplay(Watcher):
    def __init__(self, config: Config) -> None:
        self._task = config.task.name
        self._can_resume = not probes_of(config)
        self._shows_text = self._task in ("generate", "structured", "network")
        self._total = self._finished = 0
        self._line_is_open = False
        self._folder: Path | None = None
        self._progress: Progress | None = None

    def started(self, device: str, remaining: range, folder: Path) -> None:
        self._finished, self._total, self._folder = remaining.start, remaining.stop, folder
        print(f"device: {device}\nrun folder: {folder}\n", file=sys.stderr)
        # A bar would tear text that streams to the same terminal.
        if sys.stderr.isatty() and self._total > 1 and not (self._shows_text and sys.stdout.isatty()):
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            self._progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=True)
            unit = "steps" if self._task == "train" else "samples"
            self._progress.add_task(unit, total=self._total, completed=self._finished)
            self._progress.start()

    def text(self, piece: str) -> None:
        if self._total > 1 and not self._line_is_open:
            print(f"--- {self._finished + 1} of {self._total} ---")
        self._line_is_open = True
        print(piece, end="", flush=True)

    def result(self, result: Row) -> None:
        if self._shows_text and isinstance(result, Result):
            self.text("\n")
        if isinstance(result, StructuredResult) and not result.valid:
            print(f"not valid: {result.error}", file=sys.stderr)
        if isinstance(result, TrainingStep):
            self._show_step(result)
        self._line_is_open = False
        self._finished += 1
        if self._progress:
            self._progress.advance(self._progress.task_ids[0])

    def _show_step(self, step: TrainingStep) -> None:
        if self._progress:
            self._progress.update(self._progress.task_ids[0], description=f"loss {step.loss:.4f}")
        if step.validation_loss is not None:
            print(f"step {step.id}: loss {step.loss:.4f}, validation loss {step.validation_loss:.4f}", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._progress:
            self._progress.stop()
        if self._line_is_open or (self._shows_text and not error):
            print(file=sys.stderr)
        # Other failures would only come again.
        may_pass = error and (isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, OSError))
        if self._folder and self._can_resume and may_pass:
            print(f"to go on from here: doppler run --resume {shlex.quote(str(self._folder))}", file=sys.stderr)


_FIGURES = (
    ("prefill_tokens_per_second", "prefill {:,.1f} tokens/s", 1),
    ("decode_tokens_per_second", "decode {:,.1f} tokens/s", 1),
    ("time_to_first_token_seconds", "first token {:,.1f} ms", 1e3),
)
_QUALITIES = {
    "perplexity": ".4f",
    "accuracy": ".4f",
    "accuracy_per_byte": ".4f",
    "kl_divergence": ".3e",
    "top1_agreement": ".4f",
}
_BENCH_FIGURES = (
    *_FIGURES,
    ("decode_gb_per_second", "decode reads {:,.1f} GB/s", 1),
    ("peak_device_bytes", "GPU buffers {:,.0f} MiB", 2**-20),
    ("peak_host_bytes", "peak host memory {:,.0f} MiB", 2**-20),
)
_ROWS_SHOWN = 10


def summarise(task: str, run: Run) -> None:
    {"bench": _bench, "energy": _energy, "train": _training, "tune": _tuning}.get(task, _samples)(run)


def _measured(run: Run, figures: Iterable[tuple[str, str, float]]) -> list[str]:
    return [text.format(run.metrics[key] * scale) for key, text, scale in figures if run.metrics[key] is not None]


def _samples(run: Run) -> None:
    metrics = run.metrics
    for name, form in _QUALITIES.items():
        if name in metrics:
            error = metrics[f"{name}_stderr"]
            print(f"{name} {metrics[name]:{form}}" + ("" if error is None else f" +/- {error:{form}}"))
    tokens = metrics["generated_tokens"] or metrics["prompt_tokens"]
    validity = [f"{metrics['valid_rate']:.1%} valid"] if "valid_rate" in metrics else []
    print("; ".join([*validity, f"{tokens:,} tokens", *_measured(run, _FIGURES)]), file=sys.stderr)


def _bench(run: Run) -> None:
    print("\n".join(_measured(run, _BENCH_FIGURES)))


def _training(run: Run) -> None:
    for name in ("training_loss", "validation_loss"):
        if name in run.metrics:
            print(f"{name} {run.metrics[name]:.4f}")
    print(f"adapter {run.dir / TRAINED_FOLDER}")
    if speed := run.metrics["training_tokens_per_second"]:
        print(f"{run.metrics['samples']:,} steps; {speed:,.1f} tokens/s", file=sys.stderr)


def _tuning(run: Run) -> None:
    from doppler_engine.tasks.tune.task import TUNED  # other runs need not wait for this import

    print(*(f"{name} {run.metrics[name]:.3f}" for name in ("prefill_speedup", "decode_speedup")), sep="\n")
    print(f"kernels {run.dir / TUNED}")


def _energy(run: Run) -> None:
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
