"""What version 1 wrote still opens, and what it offered is still there. Never regenerate or edit the files in v1/."""

import json
import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord
from tests.compatibility.interface import interface
from tests.support import tiny, training

V1 = Path(__file__).with_name("v1")
INPUTS = {"generate": "prompts", "score": "texts", "network": "prompts", "evolve": "prompts"}


@pytest.fixture
def samples():
    """A copy, with the checkpoint that they were made from."""
    shutil.copytree(V1, "v1")
    tiny.write_checkpoint(Path("v1/model"))
    return Path("v1").absolute()


def moved(task, samples):
    """The overrides that find a sample's files here."""
    model = [f"model.source={samples}/model"] * (task != "energy")
    prompts = [f"task.prompts={samples}/{INPUTS[task]}.jsonl"] if task in INPUTS else []
    return model + prompts + [f"task.data={samples}/texts.jsonl"] * (task == "train")


def test_the_interface_has_only_grown():
    now = interface()
    for name, entries in json.loads((V1 / "interface.json").read_text()).items():
        assert set(entries) <= set(now[name]), name


def test_configs(doppler):
    composed, gpu, server = (de.load_config(V1 / f"configs/{name}.yaml") for name in ("composed", "gpu", "server"))
    assert (composed.seed, composed.backend.name, composed.task.prompts) == (7, "numpy", str(V1 / "prompts.jsonl"))
    assert (gpu.kernels.row_lanes[0].lanes, gpu.kv_cache.name, gpu.adapters[0].scale) == (64, "tiered", 0.5)
    assert (server.server.host, server.hot_swap.allow_unsigned_local) == ("127.0.0.1", False)
    assert doppler("sweep", V1 / "configs/sweep.yaml", "--dry-run")[:2] == (0, "0: seed=0\n1: seed=1\n")


@pytest.mark.parametrize("task", sorted(path.name for path in (V1 / "run_folders").iterdir() if path.is_dir()))
def test_a_run_folder_opens_whole_and_gives_the_same_results(task, samples, doppler):
    run = StoredRun(folder := samples / "run_folders" / task)
    assert (run.config.task.name, run.edited_files()) == (task, [])
    assert len(list(run.results())) == run.metrics["samples"] > 0
    assert doppler("report", folder)[0] == 0
    # Other tiles make this a comparison within tolerance on any CPU, the one that wrote the samples included.
    tiles = ["kernels.tile_tokens=8"] * (task != "energy")
    status, verdict, _ = doppler("replay", folder, *moved(task, samples), *tiles)
    assert status == 0, verdict


def test_a_sweep_folder(samples, doppler):
    sweep = SweepRecord.open(samples / "sweep")
    assert [(job.values, job.config.seed) for job in sweep.jobs] == [({"seed": 1}, 1), ({"seed": 2}, 2)]
    assert doppler("report", sweep.path)[0] == 0
    assert doppler("replay", sweep.path, *moved("generate", samples), "kernels.tile_tokens=8")[0] == 0


def test_a_training_checkpoint_goes_on_to_the_same_loss(samples):
    folder = samples / "run_folders/train"
    *_, last = StoredRun(folder).results()
    # With another seed, only the checkpoint can lead there.
    with training.loaded(de.load_config(folder / "config.yaml", moved("train", samples))) as task:
        task.config = de.load_config(folder / "config.yaml", ["seed=99"])
        [line] = task.run(range(2, 3), folder)
    assert (line.loss, line.validation_loss) == pytest.approx((last.loss, last.validation_loss), abs=1e-4)


def test_a_signed_manifest_and_its_adapter(samples):
    signers = f"hot_swap.trusted_signers=[{{id:signer,public_key:'{samples}/signer.public.jwk'}}]"
    with de.Engine(tiny.config(samples / "model", "hot_swap=signed", signers)) as engine:
        plain = engine.generate(["Hi"])
        assert engine.hot_swap(samples / "run_folders/hot_swap.json") == ["train/adapter"]
        assert engine.generate(["Hi"])[0].logprobs != plain[0].logprobs


def test_the_manifests_of_artifacts(samples, doppler):
    """Weights are not kept, so they are made again beside each manifest, whose digests they must have."""
    assert doppler("convert", samples / "model", "rdrr")[0] == 0
    shutil.copy(samples / "manifests/rdrr.json", "rdrr/manifest.json")
    shutil.copy(samples / "manifests/manifest.json", samples / "model")
    expected = tiny.generate(tiny.config(tiny.write_checkpoint(Path("plain").absolute())), ["Hi"])[0]
    for artifact in (Path("rdrr").absolute(), samples / "model"):
        assert doppler("verify", artifact)[0] == 0
        assert tiny.generate(tiny.config(artifact), ["Hi"])[0].token_ids == expected.token_ids
