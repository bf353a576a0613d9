"""Sweeps on joblib, submitit and Optuna."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from doppler_engine.experiments.sweep import sweep as sweep_module
from tests.support import tiny
from tests.support.processes import in_new_process
from tests.support.sweeps import SAMPLED, column, results, summary

SEARCH = [
    "sweeper=optuna",
    "sweeper.metric=mean_logprob",
    "sweeper.direction=maximize",
    "sweeper.trials=14",
    "sweeper.batch=2",
]


def sweep(*arguments, **environment):
    return in_new_process("sys.exit(main())", "sweep", *arguments, **environment)


@pytest.mark.plugins
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_serial_results_and_records_failures(launcher, backend, doppler, experiment):
    settings = [
        experiment,
        backend,
        *SAMPLED,
        "seed=0,1,2",
        "sampling.max_tokens=${sampling.top_k}",
        "sampling.top_k=6",
    ]
    doppler("sweep", *settings, "output.dir=serial")
    process = sweep(*settings, "sampling.logit_bias={},{900:1}", f"launcher={launcher}", "output.dir='my sweep'")
    assert (process.returncode, column("my sweep", "status")) == (1, ["complete", "failed"] * 3), process.stderr
    assert process.stderr.count("token 900 is outside") == 3
    assert [Path(f"my sweep/{job}/results.jsonl").read_bytes() for job in (0, 2, 4)] == results("serial")
    assert column("my sweep", "weights_reused").count(False) <= (2 if launcher == "joblib" else 3)


@pytest.mark.plugins
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_worker_that_dies_fails_only_its_own_job(launcher, experiment):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, a: event == 'open' and '/1/results.partial' in str(a[0]) and os._exit(9))"
    )
    search_path = ":".join([str(Path("site").absolute()), *sys.path])
    process = sweep(experiment, "seed=range(4)", f"launcher={launcher}", "output.dir=out", PYTHONPATH=search_path)
    assert process.returncode == 1
    assert "worker was lost" in column("out", "error")[1]
    assert column("out", "status") == ["complete", "failed", "complete", "complete"]
    assert sweep("--resume", "out").returncode == 0


@pytest.mark.plugins
def test_submitits_local_workers_see_the_gpus_that_the_sweep_sees(experiment):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys\n"
        "def note(event, arguments):\n"
        "    if event == 'open' and '/0/results.partial' in str(arguments[0]):\n"
        f"        open({str(Path('seen').absolute())!r}, 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "sys.addaudithook(note)"
    )
    environment = {"PYTHONPATH": ":".join([str(Path("site").absolute()), *sys.path]), "CUDA_VISIBLE_DEVICES": "2,3"}
    process = sweep(experiment, "launcher=submitit_local", "output.dir=out", **environment)
    assert (process.returncode, Path("seen").read_text()) == (0, "2,3")


@pytest.mark.plugins
def test_a_search_follows_its_objective_resumes_and_runs_on_joblib(doppler, experiment):
    space = [
        "task.prompts=[one,two,three]",
        "sampling.temperature=interval(0.05,5)",
        "kv_cache=paged,contiguous",
        "seed=range(3)",
    ]
    status, out, _ = doppler("sweep", experiment, *space, *SEARCH, "output.dir=whole")
    rows = summary("whole")
    best = max(rows, key=lambda row: row["mean_logprob"])
    assert (status, len(rows)) == (0, 14)
    assert f"best: job {best['job']} " in out
    assert best["sampling.temperature"] < 1
    doppler("sweep", experiment, *space, *SEARCH, "sweeper.direction=minimize", "output.dir=opposite")
    # The first ten trials are random, and the rest go where the objective leads.
    up, down = (column(folder, "sampling.temperature") for folder in ("whole", "opposite"))
    assert up[:10] == down[:10]
    assert sum(up[10:]) < sum(down[10:])

    shutil.copytree("whole", "broken")
    record = json.loads(Path("broken/sweep.json").read_text())
    tiny.write_json(Path("broken/sweep.json"), record | {"jobs": record["jobs"][:12]})
    for job in range(11, 14):
        shutil.rmtree(f"broken/{job}")
    assert sweep(experiment, *space, *SEARCH, "launcher=joblib", "output.dir=parallel").returncode == 0
    Path(experiment).unlink()
    assert "14 complete (11 from before)" in doppler("sweep", "--resume", "broken")[2]
    assert results("broken") == results("parallel") == results("whole")


@pytest.mark.plugins
def test_a_search_that_another_optuna_began_keeps_its_trials_and_learns_from_them(doppler, experiment):
    """Another seed in sweep.json has the same effect: the sampler no longer proposes the stored trials."""
    space = ["task.prompts=[one,two,three]", "sampling.temperature=interval(0.05,5)", "seed=range(3)"]
    later = {}
    for direction in ("maximize", "minimize"):
        doppler("sweep", experiment, *space, *SEARCH, "sweeper.trials=12", f"output.dir={direction}")
        stored, record = results(direction), json.loads((path := Path(direction, "sweep.json")).read_text())
        record["settings"]["sweeper"] |= {"seed": 1, "trials": 18, "direction": direction}
        tiny.write_json(path, record)
        shutil.rmtree(f"{direction}/3")
        assert "18 complete (11 from before)" in doppler("sweep", "--resume", direction)[2]
        assert (results(direction)[:12], Path(direction, "superseded").exists()) == (stored, False)
        assert "(18 from before)" in doppler("sweep", "--resume", direction)[2]
        later[direction] = sum(column(direction, "sampling.temperature")[12:])
    assert later["maximize"] < later["minimize"]


@pytest.mark.plugins
def test_a_search_survives_failed_trials_but_not_a_missing_objective(doppler, experiment):
    status, _, err = doppler("sweep", experiment, *SEARCH, "sweeper.trials=4", "sampling.logit_bias={900:1},{901:1}")
    assert (status, "4 failed" in err) == (1, True)
    assert "has no perplexity" in doppler("sweep", experiment, *SEARCH, "sweeper.metric=perplexity", "seed=1,2")[2]


@pytest.mark.plugins
def test_the_blas_that_scipy_brings_is_not_taken_for_ours():
    report = "from doppler_engine.backends.cpu.threads import blas_build; print(blas_build())"
    assert in_new_process(f"import scipy.linalg; {report}").stdout == in_new_process(report).stdout != ""


@pytest.mark.plugins
def test_a_search_skips_values_that_do_not_go_together(doppler, experiment):
    space = ["task=score", "task.window=64,8", "task.stride=4,32"]
    status, _, err = doppler("sweep", experiment, *space, *SEARCH, "sweeper.trials=8", "output.dir=out")
    assert (status, "skipping the trial" in err) == (0, True)
    assert 0 < len(summary("out")) < 8


@pytest.mark.plugins
def test_workers_end_with_a_killed_sweep_which_then_resumes(doppler, experiment):
    settings = [experiment, *SAMPLED, "task.samples=20", "seed=range(8)"]
    command = [sys.executable, "-c", "from doppler_engine.cli.main import main; main()", "sweep", *settings]
    with psutil.Popen([*command, "launcher=joblib", "output.dir=out"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not all(Path(f"out/{job}").exists() for job in (0, 1, 2)):
            time.sleep(0.02)
        workers = [child for child in process.children() if "LokyProcess" in " ".join(child.cmdline())]
        process.kill()
    alive = psutil.wait_procs(workers, timeout=10)[1]
    assert (len(workers), [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]) == (2, [])
    assert sweep("--resume", "out").returncode == doppler("sweep", *settings, "output.dir=whole")[0] == 0
    assert results("out") == results("whole")


def test_a_missing_extra_is_named(doppler, monkeypatch):
    monkeypatch.setattr(sweep_module, "find_spec", lambda name: None)
    status, _, err = doppler("sweep", "seed=1,2", "launcher=joblib")
    assert (status, "doppler-engine[joblib]" in err, list(Path.cwd().iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["launcher=submitit_slurm"], "needs Slurm's sbatch"),
        (["--detach"], "only a sweep with launcher=submitit_slurm"),
        (["launcher=submitit_slurm", *SEARCH, "--detach"], "a search cannot be detached"),
    ],
)
def test_what_slurm_cannot_do_is_refused_before_the_folder_is_made(arguments, words, doppler, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, _, err = doppler("sweep", "seed=1,2", *arguments)
    assert (status, words in err, list(Path.cwd().iterdir())) == (2, True, [])


@pytest.mark.plugins
@pytest.mark.hub
def test_a_real_model_under_each_launcher(doppler):
    settings = ["backend=numpy", "sampling.max_tokens=6"]
    alone = []
    for temperature in (0.7, 1.2):
        for seed in range(3):
            doppler(
                "run", *settings, f"sampling.temperature={temperature}", f"seed={seed}", f"output.dir=alone{len(alone)}"
            )
            alone.append(Path(f"alone{len(alone)}/results.jsonl").read_bytes())
    assert len(set(alone)) > 1
    for launcher, most_loads in (("basic", 1), ("joblib", 2), ("submitit_local", 6)):
        process = sweep(
            *settings, "sampling.temperature=0.7,1.2", "seed=0,1,2", f"launcher={launcher}", f"output.dir={launcher}"
        )
        assert process.returncode == 0, process.stderr
        assert results(launcher) == alone
        assert 1 <= column(launcher, "weights_reused").count(False) <= most_loads
