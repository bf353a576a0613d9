"""What version 1 wrote still opens, through public names and commands alone. Never edit the files in v1/."""

import json
import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import tiny

V1 = Path(__file__).with_name("v1")
RELEASE = "doppler-engine 0.1.0"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def break_off(folder, lines):
    """As a kill leaves it."""
    kept = (folder / "results.jsonl").read_bytes().splitlines(keepends=True)[:lines]
    (folder / "results.partial.jsonl").write_bytes(b"".join(kept))
    receipt = json.loads((folder / "receipt.json").read_text()) | {"status": "running"}
    (folder / "receipt.partial.json").write_text(json.dumps(receipt))
    for name in ("results.jsonl", "metrics.json", "receipt.json"):
        (folder / name).unlink()
    return b"".join(kept)


def test_configs(doppler):
    composed, gpu, server = (de.load_config(V1 / f"configs/{name}.yaml") for name in ("composed", "gpu", "server"))
    assert (composed.seed, composed.backend.name, composed.task.prompts) == (7, "numpy", str(V1 / "prompts.jsonl"))
    assert (gpu.kernels.row_lanes[0].lanes, gpu.kv_cache.name, gpu.adapters[0].scale) == (64, "tiered", 0.5)
    assert (server.server.host, server.hot_swap.allow_unsigned_local) == ("127.0.0.1", False)
    assert {(each.schema_version, len(each.task.chat_variables)) for each in (composed, gpu, server)} == {(2, 0)}
    assert doppler("sweep", V1 / "configs/sweep.yaml", "--dry-run")[:2] == (0, "0: seed=0\n1: seed=1\n")


@pytest.mark.parametrize("version", ["", "schema_version: 1"])
def test_a_file_on_the_stock_config_with_a_group_file_of_its_own(version):
    Path("task").mkdir()
    Path("task/mine.yaml").write_text(
        "{name: generate, prompts: [Hi], chat: false, samples: 2, chat_date: null, match: null, shard: null}"
    )
    probe = "{id: p, stage: layer_out, layers: null, positions: null, dims: null, save: records}"
    Path("old.yaml").write_text(f"defaults: [base, task: mine]\n{version}\ndiagnostics: {{probes: [{probe}]}}")
    config = de.load_config("old.yaml")
    assert (config.task.samples, config.task.chat_variables, config.diagnostics.probes[0].id) == (2, {}, "p")


@pytest.mark.parametrize("task", sorted(path.name for path in (V1 / "run_folders").iterdir() if path.is_dir()))
def test_a_run_folder_opens_whole_and_gives_the_same_results(task, samples):
    run = de.load(folder := samples / "run_folders" / task)
    stored = [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()]
    assert (run.config.task.name, len(run.rows())) == (task, run.metrics["samples"])
    assert all(line.items() <= vars(result).items() for line, result in zip(stored, run.results, strict=True))
    assert "changed after the run" not in de.report(folder).read_text(encoding="utf-8")
    replay = de.replay(folder)
    assert replay.holds, replay
    assert f"earlier arithmetic of {RELEASE}; that release gives its bits" in str(replay)


def test_results_without_the_stop_token_open_and_do_not_differ_for_that(samples, doppler):
    old = de.load(samples / "run_folders/generate")
    assert {(result.stop_token_id, result.stop_logprob) for result in old.results} == {(None, None)}
    stop = f"sampling.stop_token_ids=[{old.results[0].token_ids[1]}]"
    new = de.run(de.load_config(old.dir / "config.yaml", [stop, "output.dir=new"]))
    assert new.results[0].stop_token_id is not None
    # The same run, as version 1 would have stored it.
    shutil.copytree("new", "older")
    lines = [{k: v for k, v in vars(result).items() if not k.startswith("stop_")} for result in new.results]
    Path("older/results.jsonl").write_text(
        "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8"
    )
    Path("older/receipt.json").write_text(
        json.dumps(new.receipt | {"formats": new.receipt["formats"] | {"results": 1}})
    )
    assert "results: the same" in doppler("diff", "older", "new")[1]


def test_a_sweep_folder(samples):
    sweep = de.load(samples / "sweep")
    assert [(row["job"], row["seed"]) for row in sweep.summary] == [(0, 1), (1, 2)]
    assert {(row["job"], row["seed"]) for row in sweep.rows()} == {(0, 1), (1, 2)}
    assert de.report(sweep.dir).is_file()
    assert [verdict.holds for verdict in de.replay(sweep.dir).verdicts] == [True, True]


def test_a_finished_sweep_resumes_without_doing_a_job_again(samples, doppler):
    before = [contents(samples / "sweep" / job) for job in "01"], (samples / "sweep/sweep.json").read_bytes()
    status, _, notices = doppler("sweep", "--resume", samples / "sweep")
    assert (status, "2 complete (2 from before)" in notices, "warning" in notices) == (0, True, False)
    assert ([contents(samples / "sweep" / job) for job in "01"], (samples / "sweep/sweep.json").read_bytes()) == before


def test_an_unfinished_sweep_does_the_rest_and_says_that_it_mixes_releases(samples, doppler):
    sweep, first = samples / "sweep", contents(samples / "sweep/0")
    expected, partial = [row["token_ids"] for row in de.load(sweep).rows()], break_off(sweep / "1", 1)
    status, _, notices = doppler("sweep", "--resume", sweep)
    assert (status, f"the jobs that {RELEASE} finished are kept" in notices) == (0, True)
    assert (contents(sweep / "0"), (sweep / "superseded/1-1/results.partial.jsonl").read_bytes()) == (first, partial)
    assert [row["token_ids"] for row in de.load(sweep).rows()] == expected
    assert "(2 from before)" in doppler("sweep", "--resume", sweep)[2]


@pytest.mark.parametrize("task", ["structured", "score", "train"])
def test_an_unfinished_run_starts_again_and_keeps_what_it_had(task, samples, doppler):
    unbroken = de.run(de.load_config((folder := samples / "run_folders" / task) / "config.yaml", ["output.dir=whole"]))
    partial = break_off(folder, 1)
    status, _, notices = doppler("run", "--resume", folder)
    assert (status, f"{RELEASE} began this run" in notices) == (0, True)
    assert (de.load(folder).results, (folder / "superseded/results.partial.jsonl").read_bytes()) == (
        unbroken.results,
        partial,
    )
    assert str(de.replay(folder)).startswith("identical")


def test_an_unfinished_run_whose_config_was_edited_is_still_refused(samples, doppler):
    break_off(folder := samples / "run_folders/score", 1)
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("seed: 0", "seed: 1"))
    status, _, refusal = doppler("run", "--resume", folder)
    assert (status, "its config.yaml was edited" in refusal) == (2, True)


def test_a_training_checkpoint_goes_on_to_the_same_loss(samples):
    def interrupt(step):
        if step.id == 2:
            raise KeyboardInterrupt

    folder = samples / "run_folders/train"
    # At this rate, only the stored checkpoint can lead to the stored loss.
    config = de.load_config(folder / "config.yaml", ["task.optimizer.learning_rate=1e-9", "output.dir=new"])
    with pytest.raises(KeyboardInterrupt):
        de.run(config, on_result=interrupt)
    shutil.copy(folder / "checkpoint.safetensors", "new")
    first, _, last = de.resume("new").results
    assert last.loss == pytest.approx(de.load(folder).results[-1].loss, abs=1e-4)
    assert last.loss != pytest.approx(first.loss, abs=1e-3)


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
