"""Both tasks from the command line: saving, replay, resume, sweeps and the report."""

import json
import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from doppler_engine.config.schema import find_faults
from doppler_engine.experiments.store import ResultsWriter, StoredRun
from doppler_engine.tasks.evolve.task import EvolveTask
from tests.networks.test_networks import CHOICES, saying
from tests.report.sweeps import HOSTILE
from tests.support.marks import ON_GPU
from tests.support.networks import adapted, ensemble, expert, model, network, node
from tests.support.sweeps import column

SMALL = ("task.search.population=5", "task.search.generations=2", "task.space.max_nodes=3", "sampling.max_tokens=3")


def saved(config):
    Path("experiment.yaml").write_text(config_yaml(config))
    return "experiment.yaml"


def read(folder, name="results.jsonl"):
    return Path(folder, name).read_bytes()


@pytest.fixture
def interrupt(doppler, monkeypatch):
    """Runs a file, with Ctrl-C after so many lines."""

    def interrupt(file, folder, lines):
        written, append = [], ResultsWriter.append

        def append_some(writer, line):
            if len(written) == lines:
                raise KeyboardInterrupt
            written.append(append(writer, line))

        with monkeypatch.context() as patch:
            patch.setattr(ResultsWriter, "append", append_some)
            assert doppler("run", file, f"output.dir={folder}")[0] == 130

    return interrupt


@pytest.fixture
def mixed(build, loras, checkpoints):
    """A network with one of everything. Its adapter is a copy that a test may change."""
    lora = shutil.copytree(loras[0], Path("lora").absolute())
    task = {
        "experts": [
            expert("a", embedding="one"),
            adapted("b", lora, embedding="two"),
            expert("c", model=model(checkpoints("yarn"))),
        ],
        "ensembles": [ensemble("e", "bc", "agreement")],
        "router": {"vectors": "hidden", "top_k": 1},
        "network": network("dag", ["a", "b", node(HOSTILE, "e")], [("a", HOSTILE), ("b", HOSTILE)]),
    }
    return lambda records, **more: saved(build("network", records, "sampling.temperature=0.8", **task, **more))


@pytest.mark.thorough
@pytest.mark.parametrize(("mode", "records"), [("generate", ["one", "two", "three"]), ("score", CHOICES)])
def test_a_network_resumes_replays_and_reports(mode, records, mixed, doppler, interrupt):
    file = mixed(records, mode=mode)
    status, shown, _ = doppler("run", file, "output.dir=whole")
    run = StoredRun(Path("whole"))
    assert status == 0
    assert all(line.text in shown for line in run.results()) if mode == "generate" else shown.startswith("perplexity")
    interrupt(file, "broken", 2)
    assert doppler("run", "--resume", "broken")[0] == 0
    assert read("broken") == read("whole")
    assert StoredRun(Path("broken")).metrics["resumed_samples"] == 2
    assert doppler("replay", "whole", "scheduler.max_batch=2")[0] == 0
    assert doppler("report", "whole")[0] == 0
    page = read("whole", "report.html").decode()
    assert (page.count('class="trace"'), page.count("<rect"), HOSTILE in page) == (run.metrics["samples"], 3, False)
    assert "The router passed it over." in page
    Path("lora/adapter_config.json").write_text(Path("lora/adapter_config.json").read_text() + " ")
    status, verdict, _ = doppler("replay", "whole", "--sample", "1")
    assert (status, "adapter_config.json changed" in verdict, "the results themselves agree" in verdict) == (
        1,
        True,
        True,
    )


@pytest.mark.hardware
def test_a_network_replays_on_the_other_backend(adapter, mixed, doppler):
    assert doppler("run", mixed(["one", "two"]), "kv_cache.dtype=f32", "output.dir=cpu")[0] == 0
    status, verdict, _ = doppler("replay", "cpu", ON_GPU)
    assert (status, ("agrees on another device" if adapter.is_software else "identical") in verdict) == (0, True)


def test_an_experts_paths_are_relative_to_the_file(build):
    config = build("network", ["hi"], experts=[adapted("plain", "./lora", model=model("./other"))])
    Path("elsewhere").mkdir()
    Path(saved(config)).rename(file := Path("elsewhere/experiment.yaml").resolve())
    [loaded] = de.load_config(file).task.experts
    assert (loaded.adapters[0].source, loaded.model.source) == (f"{file.parent}/lora", f"{file.parent}/other")


@pytest.mark.thorough
def test_a_sweep_loads_all_models_once_and_its_shards_equal_a_run(mixed, doppler):
    file = mixed(["one", "two", "three"])
    assert doppler("sweep", file, "task.router.top_k=1,2", "sweep.shards=2", "output.dir=sweep")[0] == 0
    assert doppler("run", file, "task.router.top_k=2", "output.dir=alone")[0] == 0
    assert read("sweep/0") != read("sweep/1") == read("alone")
    assert column("sweep", "weights_reused") == [False, True]


@pytest.fixture
def search(build):
    """Only `b` writes the right letter. `long` can take only the shortest inputs."""
    experts = [saying("a"), saying("b"), expert("free"), expert("long", template="{input}" * 100)]
    records = [{"prompt": prompt, "expected": "b"} for prompt in "xy"]
    return saved(build("evolve", records, *SMALL, "task.fitness.node_cost=0.01", experts=experts))


def test_a_search_saves_its_history_and_a_config_that_scores_the_same(search, doppler):
    assert doppler("run", search, "output.dir=search")[0] == 0
    run = StoredRun(Path("search"))
    history = list(run.results())
    assert [(line.id, line.sample) for line in history] == [
        (generation, rank) for generation in range(3) for rank in range(5)
    ]
    assert not [fault for line in history for fault in find_faults(vars(line), "individual.json")]
    best = [line.score for line in history[::5]]
    assert best == sorted(best)
    assert run.metrics["best_score"] == best[-1] == 1 - 0.01 * len(history[10].network["nodes"])
    assert run.metrics["evaluations"] == len({json.dumps(line.network) for line in history})
    again = de.run(de.load_config("search/best.yaml"))
    assert history[10].figures.items() <= again.metrics.items()
    assert doppler("replay", "search", "scheduler.max_batch=1")[0] == 0
    assert doppler("report", "search")[0] == 0
    page = read("search", "report.html").decode()
    assert (page.count("<polyline"), page.count("<rect")) == (5, len(history[10].network["nodes"]))


def test_a_resumed_search_scores_only_what_it_has_not_saved(search, doppler, interrupt, monkeypatch):
    doppler("run", search, "output.dir=whole")
    interrupt(search, "broken", 7)
    scored, verdict = [], EvolveTask._fitness
    monkeypatch.setattr(
        EvolveTask, "_fitness", lambda *arguments: (scored.append(arguments[1]), verdict(*arguments))[1]
    )
    assert doppler("run", "--resume", "broken")[0] == 0
    assert (read("broken"), read("broken", "best.yaml")) == (read("whole"), read("whole", "best.yaml"))
    networks = [json.dumps(line.network) for line in StoredRun(Path("whole")).results()]
    assert len(scored) == len(set(networks) - set(networks[:7]))


def test_a_search_can_be_swept_and_can_lower_a_perplexity(build, loras, doppler):
    task = {"mode": "score", "match": None, "fitness": {"metric": "perplexity", "goal": "min", "node_cost": 0}}
    experts = [expert("a"), adapted("b", loras[0])]
    file = saved(build("evolve", CHOICES, *SMALL, **task, experts=experts, ensembles=[ensemble("e", "ab")]))
    assert doppler("sweep", file, "seed=1,2", "task.search.generations=1", "output.dir=sweep")[0] == 0
    assert read("sweep/0") != read("sweep/1")
    assert column("sweep", "best_score") == [-figure for figure in column("sweep", "perplexity")]
    assert de.run(de.load_config("sweep/1/best.yaml")).metrics["perplexity"] == column("sweep", "perplexity")[1]


def test_a_network_that_cannot_run_is_recorded_and_only_all_of_them_fail_a_search(lines):
    experts = [expert("long", template="{input}" * 100, sampling={"logit_bias": {"97": 100}})]
    task = {"experts": experts, "match": None}
    settings = (*SMALL, "task.space.topologies=[chain]", "task.fitness.metric=mean_logprob")
    history = lines("evolve", ["x"], *settings, **task)
    assert {(len(line.network["nodes"]) > 1, line.score is None) for line in history} == {(False, False), (True, True)}
    assert "expert long: the prompt has" in next(line.error for line in history if line.error)
    mute = expert("mute", sampling={"logit_bias": {"257": 100}})
    with pytest.raises(de.RunError, match="no network could be scored; for one of them, it generated no token"):
        lines("evolve", ["x"], *settings, **task | {"experts": [mute]})


@pytest.mark.hardware
@pytest.mark.hub
def test_the_examples_do_what_their_pages_say_on_the_stock_model():
    answered = de.run(de.load_config(None, ["experiment=network"]))
    assert answered.metrics["accuracy"] > 0.8
    search = de.run(de.load_config(None, ["experiment=evolve"]))
    assert search.results[0].score < search.metrics["best_score"]
    assert de.run(de.load_config(search.dir / "best.yaml")).metrics["accuracy"] == search.metrics["accuracy"] == 1
