"""Hydra's composition of `defaults:` lists, over the bundled groups and those beside the user's file."""

import re
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from doppler_engine.bundled import CONF
from doppler_engine.config.interpolate import check_interpolations
from doppler_engine.config.migrate import mark_version
from doppler_engine.config.paths import mark_origins
from doppler_engine.config.root import TaskRegistry
from doppler_engine.config.tree import Tree, map_texts
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import ConfigError, Fault, InputError, did_you_mean, refuse
from doppler_engine.textfile import read_text

BASE = CONF / "base.yaml"
HYDRA_IS_FIXED = (
    "is Hydra's own, which could run code; for a sweep, use `sweep.grid`, `launcher=joblib` or `sweeper=optuna`"
)
STOCK = "__stock__"  # BASE, even if a base.yaml lies beside the user's file
_PRIMARY = "__primary__"
# OmegaConf drops a `???` when it merges, even one that was quoted to be text.
_QUESTION_MARKS = "\0???"
# And it resolves, with no bound, an interpolation that it merges over.
_OPENING = "\0{"


@cache
def groups() -> tuple[str, ...]:
    return tuple(next(iter(entry)) for entry in read_yaml(BASE)["defaults"] if isinstance(entry, dict))


def unknown_choice(group: str, choice: str, known: list[str]) -> Fault:
    advice = f"; for a checkpoint, use model.source={choice}" if group == "model" else did_you_mean(choice, known)
    return Fault(group, f"there is no choice {choice!r} (known: {', '.join(known)}){advice}")


@dataclass(frozen=True)
class SearchPath:
    """Where a config's files are looked for: beside it, then among the bundled ones, then in installed tasks."""

    tasks: TaskRegistry
    file: Path
    stated: Tree | None = field(default=None, compare=False)  # a mapping from Python, in place of the file's text

    def read(self, path: Path) -> Tree:
        return deepcopy(self.stated) if self.stated is not None and path == self.file else read_yaml(path)

    def find(self, name: str) -> Path | None:
        if name in (_PRIMARY, STOCK):
            return self.file if name == _PRIMARY else BASE
        # The user's folder comes first, so that a group bundled later cannot change an old config.
        paths = (folder / f"{name}{suffix}" for folder in (self.file.parent, CONF) for suffix in (".yaml", ".yml"))
        found = next((path for path in paths if path.is_file() and (path != self.file or path == BASE)), None)
        if not found and name.startswith("task/") and (spec := self.tasks.get(name.removeprefix("task/"))):
            return spec.yaml
        return found

    def choices(self, group: str) -> list[str]:
        files = {path.stem for folder in (self.file.parent, CONF) for path in (folder / group).glob("*.y*ml")}
        return sorted(files.union(self.tasks.names() if group == "task" else ()))

    def compose(self, chosen: dict[str, str], primary: str = _PRIMARY) -> Tree:
        """The tree of the file, or of the config named `primary`, with the `chosen` groups. Nothing is interpolated."""
        if self.file == BASE:
            return deepcopy(_compose_stock(self, tuple(chosen.items()), primary))
        return _compose(self, chosen, primary)


def mark_file(tree: Tree, path: Path) -> None:
    """Note where a file's values come from. Composing carries the marks along with them."""
    mark_origins(tree, path.parent)
    if not path.is_relative_to(CONF):
        mark_version(tree)


@lru_cache(maxsize=64)
def _compose_stock(search: SearchPath, chosen: tuple[tuple[str, str], ...], primary: str) -> Tree:
    """Hydra takes a tenth of a second, and the bundled files do not change."""
    return _compose(search, dict(chosen), primary)


def _compose(search: SearchPath, chosen: dict[str, str], primary: str) -> Tree:
    # Hydra's own config and its search for plugins take half a second, and nothing here needs them.
    for source in (_Source, StructuredConfigSource):
        SourcesRegistry.instance().register(source)
    # A loader of our own leaves Hydra's global state alone, so this works inside another Hydra application.
    sources = ConfigSearchPathImpl()
    sources.append("main", f"{_Source.scheme()}://{search.file}")
    sources.append("schema", "structured://")
    try:
        loader = ConfigLoaderImpl(sources)
        overrides = OverridesParser.create().parse_overrides(
            [f"{group}='{choice}'" for group, choice in chosen.items()]
        )
        files = CachingConfigRepository(loader.repository)
        cast(_Source, files.get_sources()[0]).search = search
        defaults = create_defaults_list(files, primary, overrides, prepend_hydra=False, skip_missing=False)
        composed = loader._compose_config_from_defaults_list(defaults.defaults, files)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _explained(error, search) from error
    except RecursionError as error:
        raise refuse("defaults", f"the files that {search.file} builds on include one another") from error
    return dict(map_texts(OmegaConf.to_container(composed), _shown))


def _explained(error: Exception, search: SearchPath) -> InputError:
    file = search.file
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if group in groups():
            return ConfigError([unknown_choice(group, choice, search.choices(group))])
        return refuse("defaults", f"{error.missing_cfg_file}.yaml is neither bundled nor beside {file}")
    reason = str(error).split("\n\n")[0].replace(_PRIMARY, file.name)
    return InputError(f"cannot compose {file}: {reason}")


def _hidden(text: str) -> str:
    return _QUESTION_MARKS if text == "???" else text.replace("${", _OPENING)


def _shown(text: str) -> str:
    return "???" if text == _QUESTION_MARKS else text.replace(_OPENING, "${")


def _hydra_defaults(entries: Any, is_top_level: bool) -> list[Any]:
    """Let `- sampling: creative` after `- base` mean what it seems to, and let a file's own values win."""
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) and entry for entry in entries):
        raise refuse("defaults", "must be a list such as [base, sampling: creative]")
    inherits = is_top_level and any(isinstance(entry, str) and entry != "_self_" for entry in entries)
    included: list[Any] = []
    overriding: list[Any] = []
    for entry in entries:
        name = entry if isinstance(entry, str) else next(iter(entry))
        if re.search(r"\bhydra\b", name):
            raise refuse("defaults", f"{name} {HYDRA_IS_FIXED}")
        if inherits and isinstance(entry, dict) and name.lstrip("/") in groups():
            overriding.append({f"override {name}": entry[name]})
        else:
            (overriding if name.startswith("override ") else included).append(entry)
    return [*included, *([] if "_self_" in included else ["_self_"]), *overriding]


class _Source(ConfigSource):
    """Hands Hydra every file through our own reader and checks."""

    search: SearchPath  # set once Hydra has made it

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path if "://" in path else f"{self.scheme()}://{path}")

    @staticmethod
    def scheme() -> str:
        return "doppler"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.search.find(config_path.removesuffix(".yaml"))
        assert path is not None
        tree = self.search.read(path)
        faults = check_interpolations(tree)
        if "hydra" in tree:
            faults.append(Fault("hydra", HYDRA_IS_FIXED))
        if faults:
            raise ConfigError(faults, f"These are in {path}.")
        if "defaults" in tree:
            tree["defaults"] = _hydra_defaults(tree["defaults"], is_top_level="/" not in config_path)
        tree |= {key: map_texts(node, _hidden) for key, node in tree.items() if key != "defaults"}
        mark_file(tree, path)
        header = self._get_header_dict(read_text(path) if path.is_file() else "")
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), header)

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in (self.search.file.parent, CONF))

    def is_config(self, config_path: str) -> bool:
        return self.search.find(config_path.removesuffix(".yaml")) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return self.search.choices(config_path)
