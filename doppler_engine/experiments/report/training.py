"""The curves of task=train."""

from doppler_engine.engine.results import TrainingStep
from doppler_engine.experiments.report.plots import Plot, curve_plot
from doppler_engine.experiments.store import StoredRun


def training(run: StoredRun) -> list[Plot]:
    steps = [line for line in run.results() if isinstance(line, TrainingStep)]

    def curve(name: str) -> list[tuple[float, float]]:
        return [(int(step.id), value) for step in steps if (value := getattr(step, name)) is not None]

    return [
        curve_plot("loss", "step", {"training": curve("loss"), "validation": curve("validation_loss")}),
        *(curve_plot(name, "step", {name: curve(name)}) for name in ("gradient_norm", "learning_rate")),
    ]
