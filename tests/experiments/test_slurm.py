"""Sweeps on a real Slurm, whose arrays hold at most four tasks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import slurm
from tests.support.slurm import call, queued, wait_until
from tests.support.sweeps import SAMPLED, column, results

pytestmark = pytest.mark.slurm
SLURM = ["launcher=submitit_slurm", "launcher.cpus_per_task=1", "launcher.mem_gb=1"]
# A shell's background job passes on that SIGINT is ignored.
COMMAND = """
import signal, sys
from doppler_engine.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""
# Each task notes when it starts and what it saves. While a file JOB.N.hold exists, it waits before its sample N.
WATCHED = """
import json, os, sys, time
from pathlib import Path

if sys.orig_argv[-2].endswith("slurm_task"):
    from doppler_engine.experiments import store

    here = Path(__file__).parent
    job = json.loads(Path(sys.orig_argv[-1]).read_text())["units"][int(os.environ["SLURM_ARRAY_TASK_ID"])]

    def note(event):
        own = {"pid": os.getpid(), "id": os.environ["SLURM_JOB_ID"], "gpus": os.environ.get("SLURM_GPUS_ON_NODE")}
        with open(here / "journal", "a") as journal:
            journal.write(json.dumps({"event": event, "job": job, **own}) + "\\n")

    def append(writer, row, original=store.ResultsWriter.append):
        if (hold := here / f"{job}.{row.id}.hold").exists():
            note("held")
        while hold.exists():
            time.sleep(0.1)
        original(writer, row)
        note(f"saved {row.id}")

    store.ResultsWriter.append = append
    note("started")
"""


@pytest.fixture(autouse=True)
def cluster(tmp_path_factory, monkeypatch):
    if obstacle := slurm.obstacle():
        pytest.skip(f"no Slurm: {obstacle}")
    with slurm.cluster(tmp_path_factory.mktemp("slurm"), monkeypatch) as folder:
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text(WATCHED)
        Path("site/journal").touch()
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path("site").absolute()), *sys.path]))
        yield folder


@pytest.fixture
def start():
    """Starts `doppler sweep` in a process of its own."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-c", COMMAND]
        processes.append(subprocess.Popen([*command, "sweep", *arguments], stderr=subprocess.PIPE, encoding="utf-8"))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def journal(event=""):
    entries = map(json.loads, Path("site/journal").read_text().splitlines())
    return [entry for entry in entries if entry["event"].startswith(event)]


def starts():
    return Counter(entry["job"] for entry in journal("started"))


def hold(job, sample):
    (path := Path(f"site/{job}.{sample}.hold")).touch()
    return path


def held(job):
    return wait_until(lambda: next((entry for entry in journal("held") if entry["job"] == str(job)), None))


def preempt():
    call("sbatch", "--partition=urgent", f"--cpus-per-task={slurm.CPUS}", "--output=/dev/null", "--wait", "--wrap=true")


def unbroken(*settings):
    return results(de.sweep(settings[0], settings[1:]).dir)


def test_ten_jobs_outlive_a_kill_and_a_preemption(experiment, start):
    settings, holds = [experiment, *SAMPLED, "seed=range(10)"], [hold(1, 2), hold(2, 1)]
    sweep = start(*settings, *SLURM, "launcher.workers=3", "output.dir=out")
    killed, _ = held(1), held(2)
    wait_until(lambda: all(Path(f"out/{job}/receipt.json").exists() for job in (0, 3)) and len(queued()) == 8)
    assert Counter(queued()) == {"RUNNING": 2, "PENDING": 6}  # the later arrays wait, to keep within `workers`
    os.kill(killed["pid"], signal.SIGKILL)
    wait_until(lambda: queued().count("RUNNING") == 1)
    preempt()
    for path in holds:
        path.unlink()
    _, notices = sweep.communicate(timeout=300)
    assert (sweep.returncode, "failed" in notices) == (0, False), notices
    assert results("out") == unbroken(*settings)
    assert len(set(results("out"))) == 10
    assert starts() == {str(job): 2 if job in (1, 2) else 1 for job in range(10)}
    assert column("out", "resumed_samples") == [0, 2, 1, *[0] * 7]
    assert len(journal("saved")) == 30
    healthy = [entry["event"] for entry in journal() if entry["job"] not in ("1", "2")]
    assert max(accumulate((event == "started") - (event == "saved 2") for event in healthy)) <= 3


def test_a_sweep_that_was_left_is_collected_and_a_lost_task_fails_alone(experiment, doppler, start):
    settings, holds = [experiment, *SAMPLED, "seed=range(5)"], [hold(1, 1), hold(4, 1)]
    folder = "my 100%j sweep"
    status, _, notices = doppler("sweep", *settings, *SLURM, f"output.dir='{folder}'", "--detach")
    assert (status, "--resume" in notices) == (0, True), notices
    cancelled, _ = held(1), held(4)
    wait_until(lambda: len(queued()) == 2)
    status, _, notices = doppler("sweep", "--resume", folder, "--detach")
    assert (status, "3 of 5 complete" in notices, "submitted" in notices) == (0, True, False)
    sweep = start("--resume", folder)
    assert "sweep folder" in sweep.stderr.readline()
    call("scancel", f"{call('squeue', '-h', '-j', cancelled['id'], '--format=%F').split()[0]}_1")
    wait_until(Path(folder, "1/error.txt").exists)
    for path in holds:
        path.unlink()
    assert sweep.wait(timeout=300) == 1
    assert column(folder, "status") == ["complete", "failed", "complete", "complete", "complete"]
    assert "(Slurm: CANCELLED)" in (error := column(folder, "error")[1])
    assert "CANCELLED" in Path(error.partition("see ")[2]).read_text()
    assert doppler("sweep", "--resume", folder)[0] == 0
    assert (results(folder), starts()) == (unbroken(*settings), {"0": 1, "1": 2, "2": 1, "3": 1, "4": 1})


def test_ctrl_c_cancels_running_and_waiting_tasks(experiment, start):
    hold(0, 1)
    sweep = start(experiment, *SAMPLED, "seed=range(6)", *SLURM, "launcher.workers=1", "output.dir=out")
    held(0)
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(timeout=60) == 130
    wait_until(lambda: not queued())
    assert (starts(), column("out", "status")) == ({"0": 1}, ["not run"] * 6)


def test_tasks_that_are_cancelled_while_they_wait_fail_at_once(experiment, start):
    hold(0, 0)
    sweep = start(experiment, "seed=range(6)", *SLURM, "launcher.workers=1", "output.dir=out")
    held(0)
    call("scancel", "--user=root")
    assert sweep.wait(timeout=60) == 1
    assert all("(Slurm: CANCELLED)" in error for error in column("out", "error"))


def test_at_its_time_limit_a_job_goes_on_unless_it_got_nowhere(experiment, doppler, start):
    settings, holds = [experiment, *SAMPLED, "seed=0,1"], [hold(0, 2), hold(1, 0)]
    de.sweep(experiment, [*settings[1:], *SLURM, "launcher.timeout_min=1", "output.dir=out"], detach=True)
    wait_until(lambda: starts()["0"] == 2 or (held(0) and "PENDING" in queued()))  # with no sweep process to see to it
    holds[0].unlink()
    sweep = start("--resume", "out")
    assert sweep.wait(timeout=300) == 1
    assert column("out", "status") == ["complete", "failed"]
    assert all(words in column("out", "error")[1] for words in ("TIMEOUT", "launcher.timeout_min"))
    holds[1].unlink()
    assert doppler("sweep", "--resume", "out", "launcher.timeout_min=7")[0] == 0
    assert "7:00" in call("squeue", "--states=all", "--format=%l").split()
    assert (results("out"), column("out", "resumed_samples")) == (unbroken(*settings), [2, 0])


def test_a_shard_that_preemption_cancels_is_submitted_again(experiment, start):
    settings, waiting = [experiment, *SAMPLED], hold("0-0", 0)
    sweep = start(*settings, *SLURM, "launcher.partition=spot", "sweep.shards=2", "output.dir=out")
    held("0-0")
    wait_until(lambda: len(queued()) == 1)
    preempt()
    waiting.unlink()
    assert (sweep.wait(timeout=300), starts()) == (0, {"0-0": 2, "0-1": 1})
    assert results("out") == unbroken(*settings)


def test_only_a_job_that_may_use_a_gpu_reserves_one(experiment, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "/nonexistent")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")  # as in a shell of another job
    automatic, on_the_cpu = de.sweep(experiment, [*SLURM, "backend=auto,numpy"]).summary
    assert ("this job reserved a GPU" in automatic["error"], on_the_cpu["status"]) == (True, "complete")
    assert {entry["job"]: entry["gpus"] for entry in journal("started")} == {"0": "1", "1": None}


def test_a_refused_submission_is_mended_by_a_resume_which_stops_at_a_failure(experiment, doppler):
    settings = ["sampling.logit_bias={900:1}", "seed=range(6)", "sweep.on_failure=stop", "launcher.workers=1"]
    status, _, errors = doppler("sweep", experiment, *settings, *SLURM, "launcher.partition=nil", "output.dir=out")
    assert (status, "invalid partition specified: nil" in errors) == (1, True)
    assert doppler("sweep", "--resume", "out", "launcher.partition=batch")[0] == 1
    assert (column("out", "status"), len(starts()) < 6) == (["failed", *["not run"] * 5], True)


def test_a_quota_and_a_silent_controller_only_delay_a_sweep(experiment, doppler, monkeypatch):
    """Quotas need an accounting database, so a script in front of sbatch plays one of two tasks."""
    (front := Path("front").absolute()).mkdir()
    sbatch, squeue = shutil.which("sbatch"), shutil.which("squeue")
    slurm.write_command(
        front / "sbatch",
        f"""last=$(echo "$@" | sed -E 's/.*--array=0-([0-9]+).*/\\1/')
        [ $(($({squeue} -hr | wc -l) + last)) -lt 2 ] && touch {front}/down && exec {sbatch} "$@"
        echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1""",
    )
    slurm.write_command(
        front / "squeue",
        f"""rm {front}/down 2>/dev/null || exec {squeue} "$@"
        echo 'Unable to contact slurm controller' >&2; exit 1""",
    )
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(front), prepend=os.pathsep)
        patch.setenv("SQUEUE_PARTITION", "urgent")
        status, _, notices = doppler("sweep", experiment, "seed=range(3)", *SLURM)
    assert (status, "goes on waiting" in notices, starts()) == (0, True, {"0": 1, "1": 1, "2": 1}), notices


def test_a_killed_search_finds_its_task_and_first_does_an_earlier_job_again(experiment, start):
    search = ["sweeper=optuna", "sweeper.metric=mean_logprob", "sweeper.direction=maximize", "sweeper.trials=2"]
    settings, waiting = [experiment, *SAMPLED, "seed=range(100)", *search], hold(1, 1)
    first = start(*settings, *SLURM, "launcher.workers=1", "output.dir=out")
    held(1)
    first.kill()
    first.wait()
    shutil.rmtree("out/0")
    second = start("--resume", "out")
    assert "sweep folder" in second.stderr.readline()
    waiting.unlink()
    assert (second.wait(timeout=120), starts()) == (0, {"0": 2, "1": 1})
    assert results("out") == unbroken(*settings)
