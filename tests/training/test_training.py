"""A training run: its files, its bytes, and going on after a break."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from doppler_engine.graph.gradients import differentiate
from doppler_engine.graph.lora import place_parameters
from doppler_engine.graph.passes import assign_buffers
from doppler_engine.loading.devices import obstacle_to_compiling
from tests.support import adapters, tiny, training
from tests.support.marks import hardware, thorough
from tests.support.processes import in_new_process

LONGER = ["task.epochs=4", "task.checkpoint_every=3", "task.validate_every=2", "task.validation=0.2"]
KEPT = ("results.jsonl", "adapter/adapter_model.safetensors", "adapter/adapter_config.json", "checkpoint.safetensors")
KILL_AFTER_LINE = """
import os, signal
from doppler_engine.experiments.store import ResultsWriter
append = ResultsWriter.append
ResultsWriter.append = lambda self, line: (append(self, line), line.id == 5 and os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


def kept_bytes(folder):
    return [Path(folder, name).read_bytes() for name in KEPT]


@pytest.fixture
def settings(checkpoints):
    return [*training.overrides(checkpoints("plain")), *LONGER]


@pytest.fixture
def interrupt(doppler, settings, monkeypatch):
    """Leaves a run that was stopped as its line of that step had been written."""

    def interrupt(step):
        def stop(self, line):
            if line.id == step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("doppler_engine.cli.run_display.RunDisplay.result", stop)
            assert doppler("run", *settings, f"output.dir=at{step}")[0] != 0
        return Path(f"at{step}")

    return interrupt


def test_a_run_leaves_an_adapter_that_gives_its_validation_loss(doppler, checkpoints):
    training.write_data([{"text": "Held out.</s>"}], "held.jsonl")
    changes = ["task.validation=held.jsonl", "task.epochs=6", "task.optimizer.learning_rate=0.02", "output.dir=run"]
    status, out, _ = doppler("run", *training.overrides(checkpoints("plain")), *changes)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (status, find_faults(metrics, "metrics.json")) == (0, [])
    assert f"validation_loss {metrics['validation_loss']:.4f}" in out
    for line in Path("run/results.jsonl").read_text().splitlines():
        assert not find_faults(json.loads(line), "training_step.json")
    scoring = tiny.score_config(checkpoints("plain"), "task.prompts=held.jsonl")
    adapted = tiny.score_config(
        checkpoints("plain"), "task.prompts=held.jsonl", adapters.using(Path("run/adapter").absolute())
    )
    assert -de.run(adapted).metrics["mean_logprob"] == pytest.approx(metrics["validation_loss"], abs=1e-5)
    assert -de.run(scoring).metrics["mean_logprob"] > metrics["validation_loss"] + 0.1
    assert doppler("replay", "run")[:2] == (0, "identical (12 samples)\n")
    assert doppler("report", "run")[0] == 0
    assert "validation" in Path("run/report.html").read_text()
    Path("run/adapter/adapter_config.json").write_text("{}")
    assert "adapter_config.json was edited" in doppler("replay", "run")[1]


def test_the_seed_decides_the_bytes_and_the_threads_do_not(doppler, settings):
    for name, changes in {"a": ["backend.threads=1"], "b": ["backend.threads=3"], "c": ["seed=9"]}.items():
        assert doppler("run", *settings, *changes, f"output.dir={name}")[0] == 0
    assert kept_bytes("a") == kept_bytes("b")
    assert kept_bytes("a")[1] != kept_bytes("c")[1]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("device", [thorough("numpy"), hardware("wgpu")])
def test_a_killed_run_resumes_to_the_same_bytes(device, doppler, settings):
    settings = [*settings, f"backend={device}"]
    assert doppler("run", *settings, "output.dir=whole")[0] == 0
    killed = in_new_process(f"exec({KILL_AFTER_LINE!r})", "run", *settings, "output.dir=killed")
    assert killed.returncode == -signal.SIGKILL
    assert doppler("run", "--resume", "killed")[0] == 0
    assert kept_bytes("killed") == kept_bytes("whole")


@pytest.mark.thorough
def test_a_run_resumes_from_any_step(doppler, settings, interrupt):
    doppler("run", *settings, "output.dir=whole")
    for step in (1, 3, 4, 6, 7, 8):
        assert doppler("run", "--resume", folder := interrupt(step))[0] == 0
        assert kept_bytes(folder) == kept_bytes("whole")
    # A power cut can lose lines that are older than the checkpoint.
    lines = (folder := interrupt(5)) / "results.partial.jsonl"
    lines.write_text(lines.read_text().splitlines(keepends=True)[0])
    assert doppler("run", "--resume", folder)[0] == 0
    assert kept_bytes(folder) == kept_bytes("whole")


@pytest.mark.thorough
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"], ids=["cut", "changed"])
def test_a_damaged_checkpoint_is_named(damage, doppler, interrupt):
    path = interrupt(5) / "checkpoint.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    status, _, errors = doppler("run", "--resume", path.parent)
    assert status == 2
    assert "checkpoint.safetensors is damaged" in errors
    path.unlink()
    assert doppler("run", "--resume", path.parent)[0] == 0


def test_a_sweep_loads_once_and_gives_each_jobs_own_bytes(doppler, settings):
    assert doppler("sweep", *settings, "task.optimizer.warmup_steps=2,5", "output.dir=sweep")[0] == 0
    rows = [json.loads(line) for line in Path("sweep/summary.jsonl").read_text().splitlines()]
    assert [row["weights_reused"] for row in rows] == [False, True]
    assert rows[0]["validation_loss"] != rows[1]["validation_loss"]
    doppler("run", *settings, "output.dir=alone")
    assert kept_bytes(sorted(Path("sweep").glob("**/adapter"))[1].parent) == kept_bytes("alone")


def test_accumulation_changes_only_the_rounding_and_the_chunk_nothing(checkpoints):
    def losses(*changes):
        config = training.config(checkpoints("plain"), "task.epochs=3", "task.optimizer.learning_rate=0.01", *changes)
        return [line.loss for line in de.run(config).results]

    apart = losses("task.batch_size=1", "task.gradient_accumulation=3", "task.loss_chunk=7")
    np.testing.assert_allclose(apart, together := losses(), rtol=1e-5)
    assert obstacle_to_compiling() or losses("task.loss_chunk=7") == together


def test_a_further_layer_costs_one_buffer_of_activations(tmp_path):
    def buffers(layers):
        folder = tiny.write_checkpoint(tmp_path / str(layers), num_hidden_layers=layers)
        graph = tiny.resolved(tiny.config(folder)).graph(256)
        whole = differentiate(graph, place_parameters(graph, adapters.ALL, 2, 1.0)).whole
        return len(set(assign_buffers(whole.ops, None).values())) + len(whole.caches)

    assert buffers(9) - buffers(3) == 6


@pytest.mark.parametrize(
    ("name", "block"), [("mixtral", "experts"), ("lfm2", "short_conv"), ("moonlight", "latent_attention")]
)
def test_other_blocks_are_refused_by_name(name, block, checkpoints):
    with pytest.raises(de.ConfigError, match=f"cannot be trained, since it has a block of {block}"):
        de.run(training.config(checkpoints(name)))


@pytest.mark.parametrize(
    ("name", "targets", "words"),
    [
        ("phi3", "q_proj,v_proj", "q_proj, k_proj, v_proj as one module, qkv_proj"),
        ("gpt_neox", "gate_proj", "has none of these"),
    ],
)
def test_targets_that_the_model_cannot_have_are_refused(name, targets, words, checkpoints):
    with pytest.raises(de.ConfigError, match=words):
        de.run(training.config(checkpoints(name), f"task.lora.target_modules=[{targets}]"))


def test_divergence_is_an_error_and_leaves_no_adapter(doppler, settings):
    status, _, errors = doppler("run", *settings, "task.optimizer.learning_rate=1e30", "output.dir=run")
    assert status == 1
    assert "training diverged" in errors
    assert not Path("run/adapter").exists()
