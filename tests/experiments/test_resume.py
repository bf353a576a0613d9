"""A resumed sweep has the bytes of an unbroken one."""

import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from doppler_engine.experiments import store
from doppler_engine.experiments.sweep import sweep as sweep_module
from tests.support import tiny
from tests.support.processes import in_new_process
from tests.support.sweeps import SAMPLED, column, results

# For each n, a forked child is killed just before its n-th change to a file, until one gets to the end.
KILL_AT_EVERY_POINT = """
import itertools, os, signal
import doppler_engine.experiments.sweep.sweep
from doppler_engine.experiments.store import ResultsWriter

append = ResultsWriter.append
ResultsWriter.append = lambda *arguments: (sys.audit("append"), append(*arguments))
for point in itertools.count():
    if not (child := os.fork()):
        changes = itertools.count()
        def maybe_die(event, arguments):
            changing = event in ("append", "os.rename", "os.remove") or (event == "open" and arguments[1] in ("x", "a"))
            if changing and os.path.exists(f"{point}/sweep.json") and next(changes) == point * STRIDE:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(maybe_die)
        os._exit(main([*sys.argv[1:], f"output.dir='{point}'"]))
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        break
print(point)
"""


@pytest.mark.thorough
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("settings", "stride"), [(["seed=1,2"], 1), (["seed=1", "sweep.shards=2"], 2)], ids=["jobs", "shards"]
)
def test_after_kill_9_at_any_point(settings, stride, doppler, experiment):
    code = f"exec({KILL_AT_EVERY_POINT.replace('STRIDE', str(stride))!r})"
    process = in_new_process(code, "sweep", experiment, *SAMPLED, *settings, OPENBLAS_NUM_THREADS="1")
    unbroken = int(process.stdout.split()[-1])
    assert unbroken > 15
    kept = set()
    for point in range(unbroken):
        assert doppler("sweep", "--resume", point)[0] == 0
        assert results(str(point)) == results(str(unbroken))
        assert column(str(point), "mean_logprob") == column(str(unbroken), "mean_logprob")
        assert not Path(str(point), "superseded").exists()
        kept |= set(column(str(point), "resumed_samples"))
    assert {0, 1, 2} <= kept


@pytest.fixture
def interrupted(doppler, experiment, monkeypatch):
    """A sweep of three jobs, stopped by Ctrl-C after two samples of the second. `whole` is the same, unbroken."""
    arguments = ["sweep", experiment, SAMPLED[0], tiny.write_records(["one", "two", "three"]), "seed=0,1,2"]
    doppler(*arguments, "output.dir=whole")
    lines, append = [], store.ResultsWriter.append

    def append_five(writer, result):
        if len(lines) == 5:
            raise KeyboardInterrupt
        lines.append(append(writer, result))

    with monkeypatch.context() as patch:
        patch.setattr(store.ResultsWriter, "append", append_five)
        assert doppler(*arguments, "output.dir=out")[0] == 130
    assert column("out", "status") == ["complete", "not run", "not run"]


@pytest.mark.usefixtures("interrupted")
def test_finished_jobs_are_untouched_and_a_torn_line_is_redone_in_a_moved_folder(doppler, experiment, monkeypatch):
    with Path("out/1/results.partial.jsonl").open("ab") as partial:
        partial.write(b'{"id": 2, "sam')
    receipt = Path("out/0/receipt.json").read_bytes()
    Path(experiment).unlink()
    shutil.move("out", "moved")
    monkeypatch.delattr(sweep_module, "date")  # the sweep has its own
    assert doppler("sweep", "--resume", "moved")[0] == 0
    assert (results("moved"), column("moved", "resumed_samples")) == (results("whole"), [0, 2, 0])
    assert Path("moved/0/receipt.json").read_bytes() == receipt
    assert column("moved", "generated_tokens")[1] <= 12


@pytest.mark.usefixtures("interrupted")
def test_a_changed_input_is_named_and_nothing_is_lost(doppler):
    tiny.write_records(["one", "2", "three"])
    status, _, err = doppler("sweep", "--resume", "out")
    assert status == 0
    assert "prompts.jsonl changed" in err
    assert [json.loads(lines.splitlines()[1])["prompt"] for lines in results("out")] == ["2"] * 3
    assert Path("out/superseded/0-1/results.jsonl").read_bytes() == results("whole")[0]
    assert results("whole")[1].startswith(Path("out/superseded/1-1/results.partial.jsonl").read_bytes())


@pytest.mark.thorough
@pytest.mark.usefixtures("interrupted")
@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path("out/0/results.jsonl").write_text("{}\n"),
        lambda: shutil.copytree("whole/2", "out/0", dirs_exist_ok=True),
    ],
)
def test_edited_or_misplaced_results_are_done_again(damage, doppler):
    damage()
    assert "job 0 is done again" in doppler("sweep", "--resume", "out")[2]
    assert results("out") == results("whole")


@pytest.mark.usefixtures("interrupted")
def test_two_processes_cannot_run_one_sweep(doppler):
    with FileLock("out/.lock"):
        assert "another process" in doppler("sweep", "--resume", "out")[2]


def test_a_failed_job_is_tried_again(doppler, experiment, checkpoints):
    assert doppler("sweep", experiment, "model.source=./late", "seed=1,2", "output.dir=out")[0] == 1
    shutil.copytree(checkpoints("plain"), "late")
    assert doppler("sweep", "--resume", "out")[0] == 0
    assert column("out", "error") == [None, None]


@pytest.mark.usefixtures("interrupted")
def test_a_missing_input_spoils_no_finished_job(doppler):
    Path("prompts.jsonl").unlink()
    status, _, err = doppler("sweep", "--resume", "out")
    assert (status, "prompts.jsonl is missing" in err, column("out", "status")[0]) == (2, True, "complete")


def test_a_file_added_to_the_checkpoint_or_an_edited_metric_is_noticed(doppler, experiment, checkpoints):
    shutil.copytree(checkpoints("plain"), "model")
    doppler("sweep", experiment, "model.source=model", "output.dir=out")
    Path("model/chat_template.jinja").write_text("x")
    assert "chat_template.jinja is new" in doppler("sweep", "--resume", "out")[2]
    Path("out/0/metrics.json").write_text(Path("out/0/metrics.json").read_text().replace(": -", ": "))
    assert "metrics.json was edited" in doppler("sweep", "--resume", "out")[2]


@pytest.mark.thorough
@pytest.mark.usefixtures("interrupted")
@pytest.mark.parametrize(
    ("override", "words"),
    [("seed=1", "only the folder"), ("launcher=joblib", "only the folder"), ("launcher.mem_gb=1", "launcher.mem_gb")],
)
def test_a_resume_changes_nothing_but_its_launchers_settings(override, words, doppler):
    stored = Path("out/sweep.json").read_bytes()
    status, _, err = doppler("sweep", "--resume", "out", override)
    assert (status, words in err, Path("out/sweep.json").read_bytes()) == (2, True, stored)


@pytest.mark.usefixtures("interrupted")
def test_a_job_goes_on_at_a_node_with_another_kernel(doppler, monkeypatch):
    monkeypatch.setattr("platform.platform", lambda: "Linux-4.18.0")
    assert doppler("sweep", "--resume", "out")[0] == 0
    assert (results("out"), column("out", "resumed_samples")) == (results("whole"), [0, 2, 0])
