"""A whole config, and what a task declares about its own section of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast

from doppler_engine.config import sections
from doppler_engine.config.classes import define
from doppler_engine.config.schema import load_schema
from doppler_engine.errors import Fault, InputError

if TYPE_CHECKING:
    from doppler_engine.config.checks import Fields

SCORING_SECTIONS = ("model", "adapters", "kernels", "kv_cache", "scheduler", "diagnostics")
GENERATING_SECTIONS = (*SCORING_SECTIONS, "sampling", "speculative")
SERVING_SECTIONS = ("hot_swap", "server")
UNHASHED = ("output", "notes", "tags")  # no part of what a run is


@dataclass(frozen=True)
class TaskConfig:
    """The base of each task's `task` section."""

    name: str
    spec: ClassVar[Any]  # set by its TaskSpec, so that code below tasks/ needs no registry


T_co = TypeVar("T_co", bound=TaskConfig, covariant=True)


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What is known of a task without importing the code that runs it."""

    config: type[TaskConfig]
    schema: str | Path  # of its section; `$defs/metrics` describes the metrics that it adds
    sections: tuple[str, ...]  # the others that it needs, besides `backend` and `output`
    task: str  # its Task class, as `module:name`
    yaml: Path | None = None  # what `task=NAME` chooses; a bundled task's is in conf/task
    paths: tuple[str, ...] = ()  # its keys that may hold a path; a * stands for each item of a list
    checks: tuple[Callable[["Fields"], Iterable[Fault]], ...] = ()  # of what the schema cannot see
    # Checks its files without a model. It is given its section, and a function that opens a run folder.
    check_input: Callable[[Any, Any], object] | None = None
    # The same for a task whose rows follow from the whole config. It returns the first, for `doppler check` to show.
    preview: Callable[[Any], str] | None = None
    # Makes its runs comparable. It is given its section and a run's rows, and gives an `Outcome` for each attempt.
    outcomes: Callable[[Any, Iterable[Any]], Iterable[Any]] | None = None
    lower_is_better: tuple[str, ...] = ()  # those of its outcomes' metrics of which that is true
    serves: bool = False  # an Engine or a server takes `chat`, `samples` and `match` from its section
    constrains: bool = False  # its section has an output format: `schema`, `regex` or `choices`
    # Its keys that only a run can honour, each with what it does. An Engine refuses a config that sets one.
    needs_run: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        self.config.spec = self

    @cached_property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """The schema of each metric that a run of it may have."""
        own = load_schema(self.schema).get("$defs", {}).get("metrics", {}).get("properties", {})
        return dict(load_schema("metrics.json")["properties"] | own)


class TaskRegistry:
    """Tasks by name: the bundled ones, and those that installed packages give as entry points."""

    def __init__(self, group: str, bundled: Mapping[str, str]) -> None:
        self._group, self._bundled = group, bundled

    def installed(self) -> dict[str, list[str]]:
        """Where each task's spec is, as `module:name`. Scanning takes a while, so bundled tasks never wait for it."""
        from importlib.metadata import entry_points

        found: dict[str, list[str]] = {}
        for entry in entry_points(group=self._group):
            found.setdefault(entry.name, []).append(entry.value)
        return {name: places for name, places in found.items() if name not in self._bundled}

    def names(self) -> list[str]:
        return [*self._bundled, *self.installed()]

    def get(self, name: str) -> TaskSpec | None:
        if not (places := [self._bundled[name]] if name in self._bundled else self.installed().get(name)):
            return None
        if len(places) > 1:
            raise InputError(f"the task {name} is registered by {' and by '.join(places)}; uninstall one")
        try:
            spec = resolve_name(places[0])
        except Exception as error:  # another package's code, which can fail in any way
            raise InputError(f"cannot load the task {name} from {places[0]}: {error!r}") from error
        if not isinstance(spec, TaskSpec):
            raise InputError(f"the task {name} is registered as {places[0]}, which is not a TaskSpec")
        return spec


@dataclass(frozen=True)
class Config(Generic[T_co]):
    """A validated, frozen config. A section that its task does not use is None, and absent from the YAML."""

    schema_version: int
    seed: int
    task: T_co
    model: sections.ModelConfig | None
    adapters: tuple[sections.AdapterConfig, ...] | None
    arithmetic: sections.ArithmeticConfig
    backend: sections.BackendConfig
    kernels: sections.KernelsConfig | None
    sampling: sections.SamplingConfig | None
    kv_cache: sections.KvCacheConfig | None
    scheduler: sections.SchedulerConfig | None
    speculative: sections.SpeculativeConfig | None
    diagnostics: sections.DiagnosticsConfig | None
    output: sections.OutputConfig
    hot_swap: sections.HotSwapConfig | None
    server: sections.ServerConfig | None
    # Programs written before these existed do not pass them.
    notes: str | None = field(default=None, kw_only=True)
    tags: tuple[object, ...] = field(default=(), kw_only=True)
    interventions: tuple[sections.InterventionConfig, ...] = field(default=(), kw_only=True)
    OMITS_NONE: ClassVar[tuple[str, ...]] = (*GENERATING_SECTIONS, *SERVING_SECTIONS)

    @property
    def spec(self) -> TaskSpec:
        return cast(TaskSpec, self.task.spec)

    @property
    def probes(self) -> tuple[sections.ProbeConfig, ...]:
        return self.diagnostics.probes if self.diagnostics else ()


@dataclass(frozen=True)
class InferenceConfig(Config[T_co]):
    """For type checkers only: a Config that has the SCORING_SECTIONS."""

    model: sections.ModelConfig
    adapters: tuple[sections.AdapterConfig, ...]
    kernels: sections.KernelsConfig
    kv_cache: sections.KvCacheConfig
    scheduler: sections.SchedulerConfig
    diagnostics: sections.DiagnosticsConfig


V = TypeVar("V")


def config_class(module: str, schema: str | Path) -> Any:
    """The class of a task's section. It, and the classes inside it, are defined in the module of that name."""
    return define(module, load_schema(schema), "TaskConfig", (TaskConfig,))


def shared_fields(kind: type[V], section: object) -> V:
    """A dataclass of those fields of a section that code outside its task works with."""
    return kind(**{each.name: getattr(section, each.name) for each in fields(cast(Any, kind))})


def decided(value: V | Literal["auto"]) -> V:
    """For code that runs once every `auto` has been replaced."""
    assert value != "auto"
    return value
