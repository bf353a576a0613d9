"""Going on with a run that broke off. What can be kept is decided by content, never by name or time."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from doppler_engine.config.load import config_sha256, relocated, saved_tree
from doppler_engine.config.paths import follow_move
from doppler_engine.config.root import Config
from doppler_engine.errors import InputError
from doppler_engine.experiments import store
from doppler_engine.experiments.diff import surroundings_changes
from doppler_engine.experiments.receipt import Receipt, earlier_release, file_changes, has_same_kernels, size_decisions
from doppler_engine.experiments.run import Watcher, record
from doppler_engine.experiments.sweep.record import is_sweep
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.storage import DRAFTS, writing
from doppler_engine.tasks.registry import load_config
from doppler_engine.textfile import read_json_object

log = logging.getLogger(__name__)

_SAME_WORK = ("config_sha256", "files", "kernels", "packages", "device")
# The saved config is resolved, so only the first attempt saw what was asked for, and decided each `auto`.
_INHERITED = ("requested_sha256", "decisions")


def saved_config(folder: Path) -> Config[Any]:
    """Of a run that can be resumed."""
    if is_sweep(folder):
        raise InputError(f"{folder} holds a sweep; use `doppler sweep --resume`")
    if (folder / store.PARTIAL_RESULTS).is_file():
        with store.locked(folder):
            if not (folder / store.CONFIG).is_file():
                raise InputError(f"the run in {folder} broke off before it began; delete the folder and start again")
    if unfinished_receipt(folder) is None:
        raise InputError(f"{folder} holds no unfinished run")
    return _followed(folder)


def _followed(folder: Path) -> Config[Any]:
    config = load_config(folder / store.CONFIG)
    return relocated(config, lambda path: follow_move(path, Path(config.output.dir), folder.resolve()))


def resume(folder: Path, config: Config[Any], watcher: Watcher) -> store.StoredRun:
    """`doppler run --resume`. `config` is the `saved_config`."""

    def salvage(receipt: Receipt) -> int:
        # Another process may have finished it while this one was loading.
        if (earlier := unfinished_receipt(folder)) is None:
            raise InputError(f"{folder} holds no unfinished run")
        changes, release = file_changes(earlier["files"], receipt["files"]), earlier_release(earlier)
        # A config has another digest once it is migrated or moved, so its own is checked against its text.
        digest = config_sha256(saved_tree(folder / store.CONFIG))
        changes += [f"its {store.CONFIG} was edited"] * (earlier["config_sha256"] != digest)
        if release and not changes:
            receipt["decisions"] = earlier["decisions"]
            return _start_over(folder, release)
        if not is_same_work(earlier, receipt, folder):
            changes += [] if release else surroundings_changes(earlier, receipt)
            raise InputError(f"{folder} cannot be resumed: {'; '.join(changes) or 'its config now resolves otherwise'}")
        if config.probes:
            raise InputError(f"{folder} cannot be resumed: what its probes saved is not in step with its results")
        resized = size_decisions(receipt) * (size_decisions(receipt) != size_decisions(earlier))
        receipt.update({key: earlier[key] for key in _INHERITED})
        receipt["decisions"] += resized
        return keep_whole_lines(folder)

    @contextmanager
    def claim(receipt: Receipt) -> Iterator[int]:
        with store.locked(folder):
            yield salvage(receipt)

    with closing(ModelCache()) as models:
        return record(models, config, folder.absolute(), watcher, claim)


def _start_over(folder: Path, release: str) -> int:
    """One run never mixes the arithmetic of two releases. What the earlier one left is kept."""
    keep_whole_lines(folder)
    with writing(kept := folder / store.SUPERSEDED):
        kept.mkdir(exist_ok=True)
        for path in [path for path in folder.iterdir() if path.name not in (store.SUPERSEDED, store.LOCK)]:
            # Two stay until they are replaced, so that the run can be resumed at any moment.
            (shutil.copy if path.name in (store.CONFIG, store.PARTIAL_RECEIPT) else shutil.move)(path, kept / path.name)
    log.warning("%s began this run, with earlier arithmetic, so it starts again; its results are in %s", release, kept)
    return 0


def unfinished_receipt(folder: Path) -> Receipt | None:
    for name in (store.RECEIPT, store.PARTIAL_RECEIPT):
        try:
            earlier = read_json_object(folder / name)
        except InputError:
            continue
        is_whole = earlier.keys() >= {*_SAME_WORK, *_INHERITED, "formats"}
        return earlier if is_whole and earlier.get("status") != "complete" else None
    return None


def is_same_work(earlier: Receipt, receipt: Receipt, folder: Path) -> bool:
    """Its inputs may have moved along with its folder, and it may go on at a node with another build of the system."""

    def work(of: Receipt) -> list[Any]:
        files = sorted((file["role"], file["sha256"]) for file in of["files"])
        portable = of | {
            "config_sha256": None,
            "kernels": None,
            "files": files,
            "device": of["device"] | {"platform": None},
        }
        return [portable[key] for key in _SAME_WORK]

    if work(earlier) != work(receipt) or not has_same_kernels(earlier, receipt):
        return False
    digests: list[str] = [earlier["config_sha256"], receipt["config_sha256"]]
    with suppress(InputError):
        if digests[0] != digests[1]:
            return digests == [config_sha256(saved_tree(folder / store.CONFIG)), config_sha256(_followed(folder))]
    return digests[0] == digests[1]


def keep_whole_lines(folder: Path) -> int:
    """Leave only the whole lines of a locked folder's results, and count them."""
    partial, published = folder / store.PARTIAL_RESULTS, folder / store.RESULTS
    with writing(folder):
        for draft in list(folder.rglob(DRAFTS)):
            draft.unlink()
        if published.is_file():
            published.replace(partial)
        if not (kept := _trim_to_whole_lines(partial) if partial.is_file() else 0):
            partial.unlink(missing_ok=True)
        (folder / store.METRICS).unlink(missing_ok=True)
        if (folder / store.RECEIPT).is_file():
            (folder / store.RECEIPT).replace(folder / store.PARTIAL_RECEIPT)
    return kept


def _trim_to_whole_lines(path: Path) -> int:
    lines = size = 0
    with path.open("r+b") as file:
        for line in file:
            try:
                json.loads(line)
            except ValueError:
                break
            if line.endswith(b"\n"):
                lines, size = lines + 1, size + len(line)
        file.truncate(size)
    return lines
