"""`task.reference`: a finished score run, whose model is loaded again beside this run's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.sections import DiagnosticsConfig, ScoreConfig
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.results import Score
from doppler_engine.errors import ConfigError, InputError, refuse
from doppler_engine.experiments import compare
from doppler_engine.experiments.receipt import Receipt, described_files
from doppler_engine.experiments.store import CONFIG, RESULTS, StoredRun
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup, prepare
from doppler_engine.tasks.score.divergence import refuse_other_vocabulary
from doppler_engine.tasks.score.task import ScoreTexts

log = logging.getLogger(__name__)

_UNWATCHED = DiagnosticsConfig(probes=(), trace=None, finiteness_guard=False)


class Reference:
    """Making one checks all that can be checked before any weights load."""

    def __init__(self, own: Setup, task: ScoreConfig, residence: Residence) -> None:
        self._run = run = reference_run(task)
        self._residence = residence
        assert isinstance(run.config, InferenceConfig)
        with _refusing(run.path):
            # With this run's task it scores these windows, gives its logits, and loads no reference of its own.
            self._setup = prepare(replace(run.config, task=task, diagnostics=_UNWATCHED), residence)
            self._setup.graph()  # so that the weights' files count as read
            roles = self._setup.files() | dict.fromkeys((run.path / CONFIG, run.path / RESULTS), "input")
            files = described_files(roles, residence.digests)
            if changes := compare.file_changes(_of_model(run.receipt["files"]), _of_model(files)):
                raise InputError(f"its model is not the one that ran: {'; '.join(changes)}")
            refuse_other_vocabulary(own, self._setup)
        _refuse_other_tokens(ScoreTexts(own, replace(task, shard=None)), run)
        self.files = [file | {"role": "reference"} for file in files]

    def load(self) -> LoadedModel:
        with _refusing(self._run.path):
            model = LoadedModel(self._setup, self._residence)
        then, now = self._run.receipt["device"], model.plan.device
        if (then["name"], then["driver"]) != (now.name, now.driver):
            log.warning(
                "the reference ran on %s (%s), and now runs on %s (%s)",
                then["name"],
                then["driver"],
                now.name,
                now.driver,
            )
        return model


def reference_run(task: ScoreConfig) -> StoredRun:
    """What can be checked without either model."""
    assert task.reference
    with _refusing(path := Path(task.reference)):
        run = StoredRun(path)
        if edited := run.edited_files():
            raise InputError(f"its {edited[0]} was edited after the run")
        if (theirs := run.config.task).name != "score":
            raise InputError(f"it is a run of task={theirs.name}, and must be one of task=score")
        if theirs.shard:
            raise InputError("it is one shard; name the whole run, even for a shard")
        if (theirs.window, theirs.stride) != (task.window, task.stride):
            raise InputError(f"it scored other windows; use task.window={theirs.window} task.stride={theirs.stride}")
    return run


def _of_model(files: list[dict[str, Any]]) -> Receipt:
    return {"files": [file for file in files if file["role"] in ("model", "tokenizer", "adapter")]}


def _refuse_other_tokens(texts: ScoreTexts, run: StoredRun) -> None:
    for item, line in zip_longest(texts.items(), run.results()):
        if not (item and isinstance(line, Score)):
            problem = f"only {'this run' if item else 'it'} has the record {(item or line).id!r}"
        elif (item.token_ids, item.first_scored) != (line.token_ids, sum(each is None for each in line.logprobs)):
            problem = f"record {item.id!r} differs"
        else:
            continue
        raise refuse("task.reference", f"{run.path}: it scored other tokens: {problem}")


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """A fault of the reference's config must not read as one of this run's."""
    try:
        yield
    except ConfigError as error:
        problems = "; ".join(f"its {key}: {problem}" for key, problem in error.faults)
        raise refuse("task.reference", f"{path}: {problems}") from error
    except InputError as error:
        raise refuse("task.reference", str(error) if str(path) in str(error) else f"{path}: {error}") from error
