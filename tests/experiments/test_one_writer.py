"""A folder has one writer, and a job's results never stand under another's label."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import doppler_engine as de
from doppler_engine import storage
from doppler_engine.experiments import run as run_module
from doppler_engine.experiments import store
from doppler_engine.experiments.sweep import sweep as sweep_module
from tests.support.sweeps import SAMPLED, results

SETTINGS = [*SAMPLED, "sampling.max_tokens=2", "output.dir=out"]


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.fixture
def start(experiment):
    def start(kind, seed):
        settings = [*SETTINGS, f"seed={seed}"]
        return de.sweep(experiment, settings) if kind == "sweep" else de.run(de.load_config(experiment, settings))

    return start


@pytest.mark.parametrize("winner", ["run", "sweep"])
@pytest.mark.parametrize("loser", ["run", "sweep"])
def test_one_that_found_the_folder_free_too_early_changes_nothing(winner, loser, start, monkeypatch):
    output_path, left = store.output_path, {}

    def overtaken(*arguments):
        path = output_path(*arguments)
        patch.undo()
        start(winner, 1)
        left.update(contents())
        return path

    with monkeypatch.context() as patch:
        patch.setattr(sweep_module if loser == "sweep" else store, "output_path", overtaken)
        with pytest.raises(de.ConfigError, match="is in use"):
            start(loser, 2)
    assert contents() == left != {}


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_nothing_is_written_without_the_lock(kind, start):
    with FileLock("out/.lock"):
        with pytest.raises(de.InputError, match="another process is still running"):
            start(kind, 1)
        assert list(contents()) == [Path("out/.lock")]
    assert start(kind, 1).dir.name == "out"


def test_a_run_stays_locked_until_its_receipt_is_written(start, monkeypatch):
    write_json, tried = run_module.write_json, []

    def write_with_a_rival(path, content):
        if path.name in (store.METRICS, store.RECEIPT):
            tried.append(path.name)
            with pytest.raises(de.InputError, match="another process is still running"):
                de.resume("out")
        write_json(path, content)

    monkeypatch.setattr(run_module, "write_json", write_with_a_rival)
    assert (len(start("run", 1).results), tried) == (3, [store.METRICS, store.RECEIPT])
    assert not Path("out/.lock").exists()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=["nfs", "lustre"])
def test_a_file_system_without_locks_gets_a_warning(code, start, monkeypatch, caplog):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    assert len(start("sweep", 1).rows()) == 3
    assert "has no locks" in caplog.text


def test_two_writers_of_one_file_do_not_share_a_draft(monkeypatch):
    def interleave(descriptor):
        patch.undo()
        storage.write_text(Path("report.html"), "the second, which is longer")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interleave)
        storage.write_text(Path("report.html"), "the first")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("report.html", "the first")]


def test_a_job_that_is_not_its_entry_counts_nowhere_until_it_is_done_again(start):
    start("sweep", "1,2")
    whole = results("out")
    shutil.copytree("out/1", "out/0", dirs_exist_ok=True)
    words = "holds a run of another config than its entry in sweep.json"
    loaded = de.load("out")
    assert [job["status"] for job in loaded.summary] == ["failed", "complete"]
    assert words in loaded.summary[0]["error"]
    assert {row["seed"] for row in loaded.rows()} == {2}
    assert words in de.report("out").read_text()
    verdicts = de.replay("out").verdicts
    assert ([verdict.holds for verdict in verdicts], words in str(verdicts[0])) == ([False, True], True)
    de.resume("out")
    assert results("out") == whole
