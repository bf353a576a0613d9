"""Boards and L2 states, from a config to a run folder."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from doppler_engine.tasks.energy.relaxation import Flag, Quintel, Terms
from doppler_engine.tasks.energy.states import energy_of, satisfied_rules
from tests.energy.support import ALL_FLAGS, WITH_ADAM, config, plain_components
from tests.support.sweeps import column


def line_of(*overrides, task="energy"):
    [line] = de.run(config(*overrides, task=task)).results
    return line


def test_a_run_prints_its_board_and_leaves_no_language_model_settings(doppler):
    status, out, _ = doppler("run", "experiment=quintel", "backend=numpy", "output.dir=run")
    assert status == 0
    assert out.count("#") == 101
    assert out.count(": satisfied") == 5
    assert out.endswith("(converged)\n")
    sections = [line.partition(":")[0] for line in Path("run/config.yaml").read_text().splitlines() if line[0] != " "]
    assert " ".join(sections) == "schema_version seed task arithmetic backend output notes tags interventions"
    for name, schema in (("results.jsonl", "energy_state.json"), ("metrics.json", "metrics.json")):
        assert find_faults(json.loads(Path("run", name).read_text()), schema) == []


def test_the_line_describes_the_returned_state(backend):
    run = de.run(config(backend, "seed=1337", "loop.max_steps=10", "loop.history_every=4"))
    [line], tensors = run.results, load_file(run.dir / "state.safetensors")
    energy = energy_of(de.load_config(run.dir / "config.yaml").task.problem)
    assert energy == Quintel(5, Flag(1 + 2 + 8 + 32), Terms(1, 0.2, 0, 0.01), 12, 0)
    symmetry, count, _, binarize = plain_components(energy, line.state)
    assert line.components == pytest.approx(
        {"symmetry": symmetry, "count": count, "center": None, "binarize": binarize}, abs=1e-7
    )
    assert (line.steps, line.stop_reason) == (10, "max_steps")
    assert [point["step"] for point in line.history] == [0, 4, 8, 10]
    assert line.history[-1]["energy"] == line.energy == pytest.approx(symmetry + count + binarize, abs=1e-7)
    assert tensors["state"].ravel().tolist() == line.state
    assert (
        [list(map(int, row)) for row in line.board] == tensors["board"].tolist() == (tensors["state"] >= 0.5).tolist()
    )


def test_the_initial_state_is_clamped_before_it_can_pass_for_converged():
    only_binarize = ("size=2", "symmetry=null", "count=null", "loop.min_steps=0")
    line = line_of("backend=numpy", *only_binarize, "initial=[5,-5,0.5,0.5]", "loop.max_steps=0")
    assert (line.state, line.stop_reason, line.rules) == ([1, 0, 0.5, 0.5], "max_steps", {})


@pytest.mark.parametrize(
    ("overrides", "stop"),
    [
        # The energy after s steps is 0.5 / 4^s.
        (["loop.threshold=0.001"], (5, "converged")),
        (["loop.threshold=0.001", "loop.min_steps=9"], (9, "converged")),
        (["loop.threshold=null", "loop.stall={steps:3,min_decrease:0.05}"], (5, "stalled")),
        (["loop.threshold=null", "loop.stall=null", "loop.max_steps=8"], (8, "max_steps")),
    ],
)
def test_a_run_stops_for_its_reason_however_often_it_reads_back(backend, overrides, stop):
    halving = (backend, "shape=[2]", "initial=[1,-1]", "target=zeros", "optimizer.step_size=0.5", *overrides)
    line, other = (line_of(*halving, f"loop.readback_every={every}", task="energy_l2") for every in (64, 4))
    assert (line.steps, line.stop_reason) == stop
    assert line.state == [0.5**line.steps, -(0.5**line.steps)]
    assert line == other


def test_an_overflow_fails_the_run(backend):
    with pytest.raises(de.RunError, match=r"not finite at step 1.*task\.dtype=f32"):
        line_of(
            backend,
            "task.dtype=f16",
            "initial=zeros",
            "optimizer.step_size=1.9",
            "shape=[1]",
            "target=[60000]",
            task="energy_l2",
        )


@pytest.mark.parametrize(
    ("rows", "satisfied"),
    [
        (["101", "010", "101"], {"mirror_x", "mirror_y", "diagonal", "center"}),
        (["111", "010", "000"], {"mirror_x", "count", "center"}),
        (["100", "101", "100"], {"mirror_y", "count"}),
        (["110", "100", "000"], {"diagonal"}),
    ],
)
def test_the_rules_that_a_board_satisfies(rows, satisfied):
    board = np.array([list(map(int, row)) for row in rows], np.uint8)
    rules = satisfied_rules(Quintel(3, ALL_FLAGS, Terms(1, 1, 1, 1), 4, 1), board)
    assert {rule for rule, holds in rules.items() if holds} == satisfied


def test_a_run_replays_on_either_backend_and_an_edited_state_is_noticed(doppler, adapter):
    folder = de.run(config("backend=numpy", WITH_ADAM, "loop.max_steps=20")).dir
    assert doppler("replay", folder)[:2] == (0, "identical (1 sample)\n")
    assert doppler("replay", folder, "backend=wgpu")[0] == 0
    assert doppler("replay", folder, "backend=wgpu", "task.problem.optimizer.step_size=0.101")[0] == 1
    (folder / "state.safetensors").write_bytes(b"")
    status, out, _ = doppler("replay", folder)
    assert status == 1
    assert "state.safetensors was edited" in out


def test_a_sweep_tabulates_energies_and_replays(doppler):
    status, out, _ = doppler("sweep", "task=energy", "backend=numpy", "task.problem.size=3,4", "output.dir=sweep")
    assert status == 0
    assert "rules_satisfied" in out
    assert column("sweep", "energy") == [line_of("backend=numpy", f"size={size}").energy for size in (3, 4)]
    assert doppler("replay", "sweep")[0] == 0


@pytest.mark.parametrize("had_finished", [False, True])
def test_an_interrupted_run_resumes(doppler, had_finished):
    folder = de.run(config("backend=numpy", "loop.max_steps=5")).dir
    results, receipt = (folder / "results.jsonl").read_bytes(), json.loads((folder / "receipt.json").read_text())
    (folder / "receipt.json").write_text(json.dumps(receipt | {"status": "interrupted"}))
    if not had_finished:
        (folder / "results.jsonl").write_bytes(results[:50])
        (folder / "state.safetensors").unlink()
    assert doppler("run", "--resume", folder)[0] == 0
    assert (folder / "results.jsonl").read_bytes() == results
    assert json.loads((folder / "receipt.json").read_text())["outputs"] == receipt["outputs"]


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        (["size=8"], "optimizer.step_size", "below 2 / L = 0.078125"),
        (["center={weight:6,target:1}"], "optimizer.step_size", "L = 22"),
        (["symmetry.weight=2", "symmetry.diagonal=true"], "optimizer.step_size", "L = 24"),
        (["size=4", "center={weight:1,target:1}"], "center", "no middle cell"),
        (["count.target=26"], "count.target", "25 cells"),
        (["binarize.weight=-1"], "binarize.weight", "> 0"),
        (["clamp.max=2"], "clamp", "within [0, 1]"),
        (["clamp.min=1"], "clamp.min", "less than max"),
        (["symmetry={mirror_x:false,mirror_y:false}"], "symmetry", "no rule on"),
        (["symmetry=null", "count=null", "binarize=null"], "symmetry", "at least one"),
        (["initial=[1,2]"], "initial", "lists 2 values"),
        (["loop.max_steps=3"], "loop.min_steps", "at most max_steps=3"),
        (["optimizer.beta1=0.9"], "optimizer.beta1", "not a known key"),
        (["name=quintal"], "name", "quintel"),
        (["model=gpt2"], "model", "no effect"),
        (["kernels.name=auto"], "kernels", "no effect"),
    ],
)
def test_a_bad_board_is_refused(overrides, key, words):
    with pytest.raises(de.ConfigError) as refusal:
        config(*overrides)
    [fault] = refusal.value.faults
    assert fault.key.removeprefix("task.problem.") == key
    assert words in fault.problem


def test_a_bad_l2_problem_is_refused_with_all_its_faults():
    with pytest.raises(de.ConfigError, match=r"(?s)at most 16,777,216.*below 2 / L = 0\.1,"):
        config("shape=[4097,4096]", "scale=20", task="energy_l2")


def test_descent_never_rises_just_below_the_bound():
    line = line_of("backend=numpy", "size=8", "optimizer.step_size=0.078")
    energies = [point["energy"] for point in line.history]
    assert energies == sorted(energies, reverse=True)


def test_a_state_above_the_binding_limit_is_refused(adapter):
    with pytest.raises(de.ConfigError, match=r"needs 16,384 bytes.*backend=numpy"):
        line_of("backend=wgpu", "backend.max_binding_bytes=1024", task="energy_l2")
