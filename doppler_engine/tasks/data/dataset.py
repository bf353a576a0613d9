"""A `data` section: where its rows are, which of them are taken, and in what order."""

import hashlib
import logging
import pickle
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from doppler_engine.config.root import Config
from doppler_engine.config.sections import DataConfig, ShardConfig
from doppler_engine.engine.records import located
from doppler_engine.errors import InputError, refuse
from doppler_engine.tasks.data.files import TableLayout, located_rows, matching_files
from doppler_engine.tasks.data.hub import fetch_split, local_split
from doppler_engine.tasks.data.records import count_unique, shard_span
from doppler_engine.tasks.data.templates import RowTemplate

if TYPE_CHECKING:
    from doppler_engine.loading.devices import Decisions

log = logging.getLogger(__name__)


class DataRow(NamedTuple):
    origin: str
    id: str | int
    fields: dict[str, Any]


class Location(NamedTuple):
    files: tuple[Path, ...]
    commit: str | None  # of a hub data set
    has_splits: bool


def locate(key: str, data: DataConfig) -> Location:
    """It downloads a hub data set, unless that is cached."""
    assert data.source
    if not isinstance(data.source, str) or _names_files(data.source):
        patterns = [data.source] if isinstance(data.source, str) else data.source
        files = matching_files(f"{key}.source", patterns)
        if idle := [name for name in ("subset", "split") if getattr(data, name)]:
            log.info("%s.source names the files themselves, which stand for its %s", key, " and ".join(idle))
        return Location(files, None, has_splits=False)
    if data.split is None:
        cure = "for all the files of a folder, write FOLDER/*.jsonl"
        raise refuse(f"{key}.split", f"is null, but {data.source} is no data file; name a split, such as test; {cure}")
    if (folder := Path(data.source)).is_absolute():
        found, commit = local_split(key, folder, data.subset, data.split), None
    elif data.revision is None:
        raise refuse(f"{key}.revision", "is null, but a hub data set needs a commit, a branch, a tag or `auto`")
    else:
        found, commit = fetch_split(key, data.source, data.subset, data.split, data.revision)
    return Location(matching_files(f"{key}.source", list(map(str, found))), commit, has_splits=True)


def pinned(config: Config[Any], key: str, data: DataConfig, decisions: "Decisions") -> Config[Any]:
    """With the commit, or the files of a pattern, that the section at `key` stands for now."""
    files, commit, _ = locate(key, data)
    if data.revision != commit:
        reason = "the commit that it names in the cache or on the hub" if commit else "not a hub data set"
        config = decisions.apply(config, f"{key}.revision", commit, reason)
    if "*" in "".join(data.source or ()):
        config = decisions.apply(config, f"{key}.source", tuple(map(str, files)), "the files that match")
    return config


def _names_files(source: str) -> bool:
    """Loading the config has made every path absolute, and left hub ids as they were."""
    return Path(source).is_absolute() and not Path(source).is_dir()


class Dataset:
    """Its files are read again on each pass. `names` are the fields that are wanted, by which a header is known."""

    def __init__(self, key: str, data: DataConfig, seed: int, names: Collection[str]) -> None:
        self._key, self._data = key, data
        self.location = locate(key, data)
        self._where = RowTemplate.of_condition(f"{key}.where", data.where) if data.where else None
        self._id = RowTemplate.of_expression(f"{key}.id", data.id) if data.id else None
        self._seed = None if data.shuffle is False else seed if data.shuffle is True else data.shuffle
        self._columns = TableLayout({*names, *(self._where.names if self._where else ())})

    def __iter__(self) -> Iterator[DataRow]:
        rows = self._in_file_order() if self._seed is None else _shuffled(self._in_file_order(), self._seed)
        return islice(rows, self._data.limit)

    def span(self, shard: ShardConfig | None) -> range:
        """The positions of a shard's rows. It checks that there are rows, and that no two have the same id."""
        cure = f"; give other ids in {self._key}.id, or null for the rows' positions"
        if not (count := count_unique(lambda: ((row.origin, row.id) for row in self), cure)):
            which = f" for which {self._key}.where holds" * bool(self._where)
            raise InputError(f"{self._key}.source: {', '.join(map(str, self.location.files))} has no rows{which}")
        return shard_span(count, shard)

    def rows(self, span: range) -> Iterator[DataRow]:
        return islice(self, span.start, span.stop)

    def _in_file_order(self) -> Iterator[DataRow]:
        for number, (origin, row) in enumerate(located_rows(self.location.files, self._columns)):
            with located(origin):
                if not isinstance(fields := {"text": row} if isinstance(row, str) else row, dict):
                    raise InputError(f"expected a row with named fields, not {row!r:.60}")
                if self._where and not self._where.value(fields):
                    continue
                name = self._id.value(fields) if self._id else None
                if isinstance(name, float) and name.is_integer():  # as pandas writes a column that has a null
                    name = int(name)
                if type(name) not in (str, int, type(None)):
                    raise InputError(f"{self._key}.id must give a text or an integer, not {name!r:.60}")
            yield DataRow(origin, number if name in (None, "") else name, fields)


def _shuffled(rows: Iterable[DataRow], seed: int) -> Iterator[DataRow]:
    """By a hash, which no release of Python or NumPy changes. The rows wait on disk."""
    import numpy as np

    keys, offsets = array("Q"), array("Q")
    with tempfile.TemporaryFile() as spool:
        for number, row in enumerate(rows):
            keys.append(int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8]))
            offsets.append(spool.tell())
            pickle.dump(row, spool)
        for index in np.argsort(keys, kind="stable"):
            spool.seek(offsets[index])
            yield pickle.load(spool)
