"""`doppler replay` and `doppler diff`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.artifacts.digests import file_sha256
from doppler_engine.config.load import revalidated
from doppler_engine.experiments.diff import diff_results
from doppler_engine.experiments.store import StoredRun
from doppler_engine.loading import resolve
from tests.support import tiny


@pytest.fixture
def saved(doppler, experiment, checkpoints):
    """The arguments of the run in `out`, which has its own copy of the model and a template that prints the date."""
    shutil.copytree(checkpoints("plain"), "model")
    Path("model/chat_template.jinja").write_text("{{ strftime_now('%F') }} {{ messages[0].content }}")
    records = tiny.write_records([{"prompt": "one", "id": "first"}, "two", "three"])
    arguments = [
        "run",
        experiment,
        "model.source=model",
        records,
        "task.chat=true",
        "task.samples=2",
        "sampling.temperature=1",
        "sampling.stop_token_ids=[]",  # the samples follow from today's date, so none may end early on some day
    ]
    assert doppler(*arguments, "output.dir=out")[0] == 0
    return arguments


def flip_byte(path, marker):
    data = bytearray(Path(path).read_bytes())
    data[data.rindex(marker) if marker else -2] ^= 1
    Path(path).write_bytes(data)


def edit_receipt(edit):
    receipt = json.loads(Path("out/receipt.json").read_text())
    edit(receipt)
    tiny.write_json(Path("out/receipt.json"), receipt)


@pytest.mark.usefixtures("saved")
def test_identical_when_moved_from_elsewhere_and_on_another_day(doppler, tmp_path, monkeypatch):
    Path("far").mkdir()
    shutil.move("out", "far/moved")
    monkeypatch.chdir("far")
    monkeypatch.delattr(resolve, "date")  # asking for today would now fail
    before = sorted(tmp_path.rglob("*"))
    assert doppler("replay", "moved")[:2] == (0, "identical (6 samples)\n")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.usefixtures("saved")
def test_one_sample_another_batch_and_moved_inputs(doppler):
    assert doppler("replay", "out", "--sample", "first")[:2] == (0, "identical (2 samples)\n")
    assert doppler("replay", "out", "--sample", "2:1")[:2] == (0, "identical (1 sample)\n")
    assert doppler("replay", "out", "--sample", "9")[0] == 2
    assert doppler("replay", "out", "scheduler.max_batch=1")[:2] == (
        0,
        "identical (6 samples)\n  scheduler.max_batch: 12 -> 1\n",
    )
    shutil.move("model", "elsewhere")
    status, out, _ = doppler("replay", "out")
    assert (status, "model.safetensors is missing" in out) == (1, True)
    assert doppler("replay", "out", "model.source=elsewhere")[0] == 0


def test_a_sweep_finds_the_inputs_that_moved_with_its_project(doppler, experiment, checkpoints):
    shutil.copytree(checkpoints("plain"), "project/model")
    for name in "ab":
        Path(f"project/{name}.txt").write_text(name)
    inputs = ["model.source=project/model", "task.prompts=project/a.txt,project/b.txt"]
    assert doppler("sweep", experiment, *inputs, "output.dir=project/sweeps/out")[0] == 0
    Path("far").mkdir()
    shutil.move("project", "far/renamed")
    status, out, _ = doppler("replay", "far/renamed/sweeps/out")
    assert (status, out.count("identical"), "renamed/b.txt" in out) == (0, 2, True)
    Path("far/renamed/b.txt").write_text("edited")
    first, second = de.replay("far/renamed/sweeps/out").verdicts
    assert (first.holds, second.holds, "b.txt changed" in str(second)) == (True, False, True)


def test_a_config_that_was_edited_in_python_replays(configure, doppler):
    Path("p.txt").write_text("a")
    config = configure()
    edited = replace(
        config, task=replace(config.task, prompts="p.txt"), sampling=replace(config.sampling, temperature=1)
    )
    assert doppler("replay", de.run(edited).dir)[:2] == (0, "identical (1 sample)\n")
    Path("owner/name").mkdir(parents=True)
    assert revalidated(replace(config, model=replace(config.model, source="owner/name"))).model.source == "owner/name"


def test_only_an_edit_counts_as_one_and_not_a_link(configure):
    Path("data").mkdir()
    Path("data/p.txt").write_text("a")
    folder = de.run(configure("task.prompts=data/p.txt", r"sampling.stop=['\${a}']")).dir
    Path("data").symlink_to(Path("data").rename("elsewhere"))
    assert StoredRun(folder).edited_files() == []
    (saved := folder / "config.yaml").write_text(saved.read_text().replace("seed: 0", "seed: 1"))
    assert StoredRun(folder).edited_files() == ["config.yaml"]


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("path", "marker", "words"),
    [
        ("model/model.safetensors", None, 'the first is id "first" sample 0, at token 0'),
        ("model/model.safetensors", b'{"__metadata__', "could not run again"),
        ("model/tokenizer.json", b"turn", "results themselves agree"),
        ("model/tokenizer.json", b"}", "could not run again"),
        ("model/chat_template.jinja", b" {{ m", "6 of 6 samples differ"),
        ("prompts.jsonl", b"wo", "2 of 6 samples differ; the first is id 1 sample 0, where prompt_token_ids"),
    ],
)
def test_one_changed_byte_is_named(path, marker, words, doppler):
    flip_byte(path, marker)
    status, out, _ = doppler("replay", "out")
    assert (status, out.count(" changed (SHA-256")) == (1, 1)
    assert f"{Path(path).absolute()} changed" in out
    assert words in out


@pytest.mark.usefixtures("saved")
def test_a_last_bit_counts_on_the_same_device_and_the_version_is_named(doppler):
    lines = [json.loads(line) for line in Path("out/results.jsonl").read_bytes().splitlines()]
    lines[3]["logprobs"][5] += 1e-7
    Path("out/results.jsonl").write_text(
        "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8"
    )
    assert "results.jsonl was edited" in doppler("replay", "out")[1]
    edit_receipt(lambda receipt: receipt.update(results_sha256=file_sha256(Path("out/results.jsonl"))))
    edit_receipt(lambda receipt: receipt["packages"].update(numpy="1.0"))
    status, out, _ = doppler("replay", "out")
    assert status == 1
    assert all(
        words in out for words in ('packages.numpy: "1.0"', "1 of 6 samples differ", "id 1 sample 1, at token 5")
    )
    edit_receipt(lambda receipt: receipt["device"].update(driver="older"))
    assert doppler("replay", "out")[0] == 1, "another conforming device must give the same bits"
    edit_receipt(lambda receipt: receipt["arithmetic"].update(same_bits_on="this device"))
    status, out, _ = doppler("replay", "out")
    assert (status, "agrees on another device" in out, 'device.driver: "older"' in out) == (0, True, True)


@pytest.mark.thorough
def test_a_device_that_does_not_conform_is_compared_within_tolerance(saved, adapter, doppler, monkeypatch):
    if not adapter.is_software:
        pytest.skip("a real GPU may conform")
    assert "fails the conformance test" in doppler(*saved, "backend=wgpu", "kv_cache.dtype=f32", "output.dir=gpu")[2]
    status, out, _ = doppler("replay", "gpu", "backend=numpy")
    assert (status, "of 0.002 allowed" in out, adapter.model in out) == (0, True, True)
    assert doppler("replay", "gpu", "backend=numpy", "--tolerance", "1e-9")[0] == 1
    monkeypatch.setattr("doppler_engine.loading.devices.adapters", tuple)
    assert doppler("replay", "gpu")[:2] == (0, out)


def test_a_whole_sweep_and_the_other_tasks(doppler, experiment):
    doppler("sweep", experiment, "seed=1,2", "output.dir=sweep")
    shutil.rmtree("sweep/1")
    status, out, _ = doppler("replay", "sweep")
    assert (status, out.splitlines()[:2]) == (1, ["job 0: identical (1 sample)", "job 1: cannot be replayed"])
    status, out, errors = doppler("replay", "sweep", "sede=3")
    assert (status, out, "sede" in errors) == (2, "", True)
    doppler(
        "run",
        experiment,
        "task=bench",
        "task.prompt_tokens=4",
        "task.warmup_seconds=0",
        "sampling.max_tokens=3",
        "output.dir=bench",
    )
    doppler("run", experiment, "task=score", "task.window=16", "task.stride=8", "output.dir=score")
    assert [doppler("replay", name)[1] for name in ("bench", "score")] == [
        "identical (3 samples)\n",
        "identical (1 sample)\n",
    ]


def test_diff_gives_keys_files_metrics_and_where_outputs_part(saved, doppler):
    doppler(*saved, "output.dir=same")
    assert doppler("diff", "out", "same")[0] == 0
    flip_byte("model/tokenizer.json", b"turn")
    doppler(*saved, "sampling.max_tokens=5", "output.dir=other")
    status, out, _ = doppler("diff", "out", "other")
    assert status == 1
    for words in (
        "config:\n  sampling.max_tokens: 12 -> 5\n",
        "tokenizer.json changed",
        "tokens_per_sample: ",
        "at token 5: ",
        "-> the end",
    ):
        assert words in out


def test_without_a_tolerance_equal_values_must_have_the_same_bytes(configure):
    [result] = tiny.generate(configure(), ["Hi"])
    old, new = ([replace(result, metadata={"a": value})] for value in (1, 1.0))
    assert [diff_results(old, new, tolerance, {}).differing for tolerance in (None, 0.0)] == [1, 0]


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda receipt: receipt.update(format_version=99), "upgrade"),
        (lambda receipt: receipt.pop("files"), "damaged"),
        (lambda receipt: receipt.update(status="failed"), "did not finish"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(edit, words, doppler):
    edit_receipt(edit)
    for arguments in (("replay", "out"), ("diff", "out", "out")):
        status, _, err = doppler(*arguments)
        assert (status, words in err) == (2, True)
