"""task=evolve: a genetic search for the best network of some experts."""

from collections.abc import Iterator

from doppler_engine.config.checks import Fields
from doppler_engine.config.root import TaskSpec
from doppler_engine.errors import Fault
from doppler_engine.tasks import network
from doppler_engine.tasks.evolve.config import EvolveConfig

_METRICS_OF_MODE = {
    "generate": ("accuracy", "mean_logprob", "tokens_per_sample", "stop_rate"),
    "score": ("accuracy", "accuracy_per_byte", "mean_logprob", "perplexity"),
}


def _fitness_can_be_measured(fields: Fields) -> Iterator[Fault]:
    metric, mode = fields["task.fitness.metric"], fields["task.mode"]
    if metric not in (known := _METRICS_OF_MODE[mode]):
        yield Fault("task.fitness.metric", f"task.mode={mode} gives only {', '.join(known)}")
    elif (mode, metric, fields["task.match"]) == ("generate", "accuracy", None):
        yield Fault("task.match", "task.fitness.metric=accuracy needs exact, contains or regex")


def _search_has_room(fields: Fields) -> Iterator[Fault]:
    search, temperature = fields["task.search"], fields["task.space.temperature"]
    if search["elites"] >= search["population"]:
        yield Fault("task.search.elites", f"leaves none of task.search.population={search['population']} for children")
    if temperature and temperature["min"] > temperature["max"]:
        yield Fault("task.space.temperature.min", f"must be at most task.space.temperature.max={temperature['max']}")


SPEC = TaskSpec(
    config=EvolveConfig,
    schema="task.evolve.json",
    sections=network.SECTIONS,
    task=f"{__name__}.task:EvolveTask",
    paths=network.PATHS,
    checks=(*network.EXPERT_CHECKS, _fitness_can_be_measured, _search_has_room),
    check_input=network.check_questions,
)
