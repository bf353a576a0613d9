"""Configs, runs and sweeps from Python."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import doppler_engine as de
from doppler_engine.loading import model_cache
from tests.support import tiny


@pytest.fixture
def stated(checkpoints):
    small = {"kv_cache": {"max_seq_len": 128}, "sampling": {"max_tokens": 4, "temperature": 1.0}}
    return {"defaults": ["base", {"backend": "numpy"}], "model": {"source": checkpoints("plain")}, **small}


def test_a_dict_is_a_file_in_the_working_directory():
    Path("sampling").mkdir()
    Path("sampling/mine.yaml").write_text("defaults: [greedy]\ntop_k: 5")
    Path("same.yaml").write_text(
        "defaults: [base, sampling: mine]\nseed: 3\ntask: {prompts: p.txt}\nsampling: {stop: [a], logit_bias: {7: 1}}"
    )
    stated = {"defaults": ["base", {"sampling": "mine"}], "seed": 3, "task": {"prompts": Path("p.txt")}}
    stated |= {"sampling": {"stop": ("a",), "logit_bias": {7: 1}}}
    config = de.load_config(stated, ["sampling.max_tokens=${seed}"])
    assert config == de.load_config("same.yaml", ["sampling.max_tokens=3"]) == pickle.loads(pickle.dumps(config))
    assert stated["defaults"] == ["base", {"sampling": "mine"}]
    with pytest.raises(de.ConfigError, match=r"defaults: \[base\]"):
        de.load_config({"seed": 3})
    with pytest.raises(de.ConfigError, match="not allowed"):
        de.load_config({"defaults": ["base"], "output": {"dir": "${oc.env:HOME}"}})


def test_a_part_of_a_hydra_apps_config_is_resolved_in_that_app():
    from hydra import compose, initialize_config_dir

    Path("app.yaml").write_text(
        "trial: 5\nengine:\n  defaults: [base]\n  seed: ${trial}\n  task: {prompts: ['costs \\${x}']}\n"
        "  sampling: {top_k: '${sampling.max_tokens}'}"
    )
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        config = de.load_config(compose("app", ["trial=6"]).engine)
    assert (config.seed, config.task.prompts, config.sampling.top_k) == (6, ("costs ${x}",), 128)
    with pytest.raises(de.ConfigError, match=r"seed: is \?\?\?"):
        de.load_config(OmegaConf.create({"defaults": ["base"], "seed": "???"}))


def test_a_run_on_an_engine_loads_nothing_and_leaves_the_same_folder(backend, configure, checkpoints, monkeypatch):
    configs = [
        configure(backend, "sampling.temperature=1", "task.samples=2"),
        tiny.score_config(checkpoints("plain"), backend),
    ]
    alone = [de.run(config) for config in configs]
    with de.Engine(configure(backend)) as engine:
        expected, stream = engine.generate(["Hi"]), engine.stream("Hi")
        start = next(stream)
        monkeypatch.delattr(model_cache, "open_backend")
        for config, other in zip([*configs, alone[0].config], [*alone, alone[0]], strict=True):
            seen = []
            run = de.run(replace(config, output=configs[0].output), engine=engine, on_result=seen.append)
            assert (seen, run.metrics["weights_reused"]) == (other.results, True)
            assert all(run.receipt[key] == other.receipt[key] for key in ("results_sha256", "files", "kernels"))
        with pytest.raises(de.InputError, match="its checkpoint is another"):
            de.run(tiny.config(checkpoints("yarn"), backend), engine=engine)
        assert (start + "".join(stream), engine.generate(["Hi"])) == (expected[0].text, expected)
    with pytest.raises(de.RunError, match="closed"):
        de.run(configs[0], engine=engine)


def test_a_sweep_is_run_loaded_replayed_and_reported(stated):
    records = tiny.write_records(
        [{"prompt": "a", "metadata": {"topic": "x"}}, {"prompt": "b", "metadata": {"topic": "y"}}]
    )
    sweep = de.sweep(stated, ["seed=0,1", records, "output.dir=s"])
    assert (sweep.dir, sweep.keys, sweep) == (Path("s").absolute(), ["seed"], de.load("s"))
    rows = de.load("s").rows()
    assert [(row["job"], row["seed"], row["id"], row["metadata.topic"]) for row in rows] == [
        (job, job, number, topic) for job in (0, 1) for number, topic in enumerate("xy")
    ]
    assert [row["text"] for row in rows[2:]] == [result.text for result in de.load("s/1").results]
    assert rows[0]["token_ids"] != rows[2]["token_ids"]
    assert str(de.replay(sweep)) == "job 0: identical (2 samples)\njob 1: identical (2 samples)"
    assert de.replay("s/0", sample=1)
    assert not de.replay("s", (each for each in ["sampling.temperature=2"])).verdicts[1].holds
    assert de.report("s") == Path("s/report.html").absolute()


def test_a_failed_job_is_named_and_resume_does_it_again(stated, caplog, checkpoints):
    stated |= {"sweep": {"grid": {"model.source": [checkpoints("plain"), "./later"]}}}
    sweep = de.sweep(stated, ["output.dir=s"])
    assert ([job["status"] for job in sweep.summary], "job 1 failed" in caplog.text) == (["complete", "failed"], True)
    assert ({row["job"] for row in sweep.rows()}, "have no rows: 1" in caplog.text) == ({0}, True)
    tiny.write_checkpoint(Path("later"))
    assert list(de.resume("s").runs) == [0, 1]


def test_rows_of_results_that_were_cut_come_with_a_warning(configure, caplog):
    path = de.run(configure("task.samples=3", "output.dir=r")).dir / "results.jsonl"
    assert len(de.load("r").rows()) > 1
    assert "changed after the run" not in caplog.text
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    assert len(de.load("r").rows()) == 1
    assert "results.jsonl was changed after the run" in caplog.text


def test_a_run_cannot_start_inside_another_on_one_engine(configure):
    with de.Engine(config := configure()) as engine:
        with pytest.raises(de.InputError, match="a run is under way"):
            de.run(config, engine=engine, on_result=lambda result: de.run(config, engine=engine))
        assert de.run(config, engine=engine).results


@pytest.mark.parametrize("call", [de.load, de.load_config, lambda path: de.replay(".", path)])
@pytest.mark.parametrize("path", ["~nobody-at-all/x", "a\0b"])
def test_odd_paths_and_overrides_are_input_errors(call, path):
    with pytest.raises(de.InputError):
        call(path)
