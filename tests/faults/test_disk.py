"""A full disk, a read-only folder, Ctrl-C and a kill, at each change that a run makes to a file."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.cli.run_display import RunDisplay
from doppler_engine.config.load import config_yaml
from doppler_engine.config.sections import OutputConfig
from doppler_engine.experiments.resume import resume, saved_config
from doppler_engine.experiments.run import Watcher
from doppler_engine.experiments.store import StoredRun
from tests.support import sweeps
from tests.support.faults import DISK_FAULTS, Killed, trap_disk
from tests.support.marks import hardware
from tests.support.runs import run_watched

ENDINGS = {
    "full": (de.DopplerError, "cannot write .*No space left"),
    "read-only": (de.DopplerError, "cannot write .*Read-only"),
    "ctrl-c": (KeyboardInterrupt, None),
    "kill": (Killed, None),
}
KINDS = ("generate", "score", "train", "energy", "network", "evolve", "tune")
QUICK = {("generate", "full"), ("score", "kill")}
# These hold times or a path, or serve only a resume.
UNREPEATABLE = ("config.yaml", "metrics.json", "receipt.json", "tuned.yaml", "checkpoint.safetensors")


def contents(folder):
    """Of the files under their final names."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    return {
        str(path.relative_to(folder)): None if path.name in UNREPEATABLE else path.read_bytes()
        for path in files
        if ".partial." not in path.name
    }


class Counting(Watcher):
    results = 0

    def result(self, result):
        self.results += 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "fault"),
    [(kind, fault) if (kind, fault) in QUICK else hardware(kind, fault) for kind in KINDS for fault in DISK_FAULTS],
)
def test_nothing_unfinished_looks_whole_and_a_resume_gives_the_unbroken_bytes(kind, fault, small_run, monkeypatch):
    config, folder = replace(small_run(kind), output=OutputConfig(str(Path("out").absolute()))), Path("out")
    with monkeypatch.context() as patch:
        counter = trap_disk(patch, fault, None)
        de.run(config)
    whole, kept, unbroken = contents(folder), set(), StoredRun(folder).receipt
    for point in range(counter.calls):
        shutil.rmtree(folder, ignore_errors=True)
        with monkeypatch.context() as patch:
            trap_disk(patch, fault, point)
            with pytest.raises(ENDINGS[fault][0], match=ENDINGS[fault][1]):
                run_watched(config, shown := Counting())
        left = contents(folder)
        assert all(whole[name] == data for name, data in left.items())
        assert fault in ("kill", "read-only") or not list(folder.rglob("*.tmp"))
        with pytest.raises(de.InputError):
            StoredRun(folder)
        if "config.yaml" not in left:
            with pytest.raises(de.InputError, match=r"before it began|no unfinished run"):
                saved_config(folder)
            continue
        kept.add(resumed := resume(folder, saved_config(folder), Watcher()).metrics["resumed_samples"])
        assert resumed == shown.results
        assert (contents(folder), StoredRun(folder).edited_files()) == (whole, [])
        assert all(StoredRun(folder).receipt[key] == unbroken[key] for key in ("decisions", "requested_sha256"))
    assert kept == set(range(StoredRun(folder).metrics["samples"] + 1))


@pytest.mark.parametrize(
    ("fault", "units"), [*(hardware(fault, "seed=1,2") for fault in DISK_FAULTS), hardware("full", "sweep.shards=2")]
)
def test_a_sweep_ends_with_a_message_and_resumes(fault, units, doppler, experiment, monkeypatch):
    arguments = ["sweep", experiment, *sweeps.SAMPLED, "sampling.max_tokens=2", units]
    doppler(*arguments, "output.dir=whole")
    for point in count():
        shutil.rmtree("out", ignore_errors=True)
        with monkeypatch.context() as patch, suppress(Killed):
            trap = trap_disk(patch, fault, point)
            status, _, errors = doppler(*arguments, "output.dir=out")
            if not trap.has_sprung:
                break
            ending = (130, "interrupted") if fault == "ctrl-c" else (1, f"error: {ENDINGS[fault][1]}")
            assert status == ending[0]
            assert re.match(ending[1], errors.splitlines()[-1])
        if Path("out/sweep.json").exists():
            assert doppler("sweep", "--resume", "out")[0] == 0
            assert sweeps.results("out") == sweeps.results("whole")
    assert point > 40


def test_a_full_disk_says_how_to_go_on(doppler, experiment, monkeypatch):
    with monkeypatch.context() as patch:
        started = RunDisplay.started
        patch.setattr(RunDisplay, "started", lambda *arguments: (started(*arguments), trap_disk(patch, "full", 0)))
        status, _, errors = doppler("run", experiment, "output.dir='my run'")
    assert status == 1
    assert errors.splitlines()[-2:] == [
        f"to go on from here: doppler run --resume '{Path('my run').absolute()}'",
        f"error: cannot write {Path('my run/results.partial.jsonl').absolute()}: No space left on device",
    ]
    assert doppler("run", "--resume", "my run")[0] == 0
    assert "holds no unfinished run" in doppler("run", "--resume", "my run")[2]


def test_a_resumed_run_counts_on_and_one_with_probes_is_not_offered_a_resume(doppler, experiment, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunDisplay, "result", interrupt)
        assert "--resume" in doppler("run", experiment, "task.prompts=[a,b]", "output.dir=out")[2]
        status, _, errors = doppler("run", experiment, "diagnostics=residuals")
    assert (status, "--resume" in errors) == (130, False)
    assert doppler("run", "--resume", "out")[1].startswith("--- 2 of 2 ---")


def test_a_run_that_is_still_going_cannot_be_resumed(small_run):
    class Rival(Counting):
        def result(self, result):
            super().result(result)
            for attempt in (lambda: saved_config(Path("out")), lambda: resume(Path("out"), config, Watcher())):
                with pytest.raises(de.InputError, match="another process is still running"):
                    attempt()

    run = run_watched(config := small_run("generate", "output.dir=out"), rival := Rival())
    assert (rival.results, [result.id for result in run.results()]) == (3, [0, 1, 2])


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("prompts.jsonl", "two", "2", "prompts.jsonl changed"),
        ("lora/adapter_config.json", '"lora_alpha": 8', '"lora_alpha": 9', "adapter_config.json changed"),
        ("out/config.yaml", "temperature: 1.0", "temperature: 0.5", "config.yaml was edited"),
        ("out/receipt.json", '"driver": "', '"driver": "another ', "device.driver"),
    ],
)
def test_a_resume_names_what_changed_and_touches_nothing(name, old, new, words, small_run, doppler, monkeypatch):
    config = small_run("adapter", "output.dir=out")
    with monkeypatch.context() as patch:
        trap_disk(patch, "ctrl-c", 10)
        with pytest.raises(KeyboardInterrupt):
            de.run(config)
    before = Path("out/results.partial.jsonl").read_bytes()
    Path(name).write_text(Path(name).read_text().replace(old, new))
    status, _, errors = doppler("run", "--resume", "out")
    assert (status, words in errors) == (2, True)
    assert Path("out/results.partial.jsonl").read_bytes() == before


@pytest.mark.thorough
def test_tuning_can_be_swept_and_a_job_that_lost_its_file_is_done_again(small_run, doppler):
    Path("tune.yaml").write_text(config_yaml(small_run("tune")))
    assert doppler("sweep", "tune.yaml", "task.context=8,9", "output.dir=out")[0] == 0
    assert "use `doppler sweep --resume`" in doppler("run", "--resume", "out")[2]
    Path("out/1/kernels/tuned.yaml").unlink()
    assert "job 1 is done again" in doppler("sweep", "--resume", "out")[2]
    for job in (0, 1):
        assert StoredRun(Path(f"out/{job}")).edited_files() == []
        assert json.loads(Path(f"out/{job}/metrics.json").read_text())["decode_speedup"] > 0
