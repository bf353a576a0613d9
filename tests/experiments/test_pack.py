"""Handing over: packs, moved projects, and notes and tags."""

import json
import shutil
import stat
import tempfile
import zipfile
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.experiments import pack as pack_module
from doppler_engine.experiments.store import ResultsWriter
from tests.support import tiny
from tests.support.adapters import using, write_peft
from tests.support.graded import write_graded

SHORT = ["sampling.max_tokens=2", "task.match=regex"]


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    """Where packs are opened."""
    (folder := Path("temporary/deep").absolute()).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def project(checkpoints):
    """Overrides for a project that has its own model, and two prompts files of one name."""
    shutil.copytree(checkpoints("plain"), "project/model")
    for name, grades in (("a", "110"), ("b", "010")):
        Path(f"project/{name}").mkdir()
        write_graded(f"project/{name}/data.jsonl", grades)
    return ["model.source=project/model", *SHORT, "output.dir=project/out/s"]


BOTH, ONE = "task.prompts=project/a/data.jsonl,project/b/data.jsonl", "task.prompts=project/a/data.jsonl"


def test_a_packed_sweep_replays_in_an_empty_folder_after_the_originals_are_deleted(
    project, experiment, doppler, monkeypatch, temporary
):
    adapter = write_peft(Path("project/adapter"))
    de.sweep(experiment, [*project, BOTH, using(adapter)])
    Path("empty").mkdir()
    assert doppler("pack", "project/out/s", "empty/s.zip", "--with-model")[0] == 0
    # The pack's own copy is what counts.
    Path("project/a/data.jsonl").write_text('"edited"')
    assert de.replay("empty/s.zip")
    shutil.rmtree("project")
    monkeypatch.chdir("empty")
    assert doppler("replay", "s.zip")[:2] == (0, "job 0: identical (3 samples)\njob 1: identical (3 samples)\n")
    assert (list(Path().iterdir()), list(temporary.iterdir())) == ([Path("s.zip")], [])

    with zipfile.ZipFile("s.zip") as archive:
        archive.extractall("by_hand")
    folder = Path("by_hand", json.loads(Path("by_hand/pack.json").read_text())["folder"])
    assert (de.replay(folder).holds, de.compare(folder).standings[0].jobs) == (True, [0])


def test_a_local_model_is_left_out_unless_asked_for_and_a_missing_input_is_no_difference(project, configure, doppler):
    de.run(configure(*project, ONE))
    assert "project/model is left out" in doppler("pack", "project/out/s", "s.zip")[2]
    assert not [name for name in zipfile.ZipFile("s.zip").namelist() if "/model/" in name]
    shutil.move("project/model", "copy")
    status, out, _ = doppler("replay", "s.zip")
    assert (status, out.splitlines()[0], "model.safetensors is missing" in out) == (1, "cannot replay", True)
    assert doppler("replay", "s.zip", "model.source=copy")[0] == 0


def test_an_evaluation_of_several_files_with_examples_is_packed(checkpoints):
    Path("project").mkdir()
    for name in ("test-1", "test-2", "train"):
        Path(f"project/{name}.jsonl").write_text(json.dumps({"q": name, "a": "x"}) + "\n")
    task = {"data": {"source": "project/test-*.jsonl"}, "prompt": "{{ q }}", "target": "{{ a }}"}
    task |= {"fewshot": {"source": ["project/train.jsonl"], "count": 1}}
    config = {"defaults": ["base", {"task": "evaluate"}], "task": task}
    overrides = [
        f"model.source={checkpoints('plain')}",
        "backend=numpy",
        "sampling.max_tokens=2",
        "kv_cache.max_seq_len=256",
    ]
    run = de.run(de.load_config(config, [*overrides, "output.dir=project/r"]))
    assert len(de.pack(run, "r.zip").inputs) == 3
    shutil.move("project", "moved")
    assert (str(de.replay("r.zip")), de.replay("moved/r").holds) == ("identical (2 samples)", True)


def test_a_reference_run_is_packed_with_its_own_model(project):
    shutil.copytree("project/model", "project/other")
    Path("project/t.txt").write_text("some text")
    de.run(tiny.score_config(Path("project/other"), "task.prompts=project/t.txt", "output.dir=project/first"))
    run = de.run(tiny.score_config(Path("project/model"), "task.prompts=project/t.txt", "task.reference=project/first"))
    de.pack(run, "r.zip", with_model=True)
    shutil.rmtree("project")
    assert str(de.replay("r.zip")) == "identical (1 sample)"


def test_a_pack_that_would_not_replay_is_not_written(project, configure):
    run = de.run(configure(*project, ONE))
    Path("s.zip").write_text("earlier")
    Path("project/a/data.jsonl").write_text('"edited"')
    with pytest.raises(de.InputError, match=r"data\.jsonl: it changed after the run"):
        de.pack(run, "s.zip")
    Path("project/a/data.jsonl").unlink()
    with pytest.raises(de.InputError, match=r"data\.jsonl is missing"):
        de.pack(run, "s.zip")
    assert (Path("s.zip").read_text(), list(Path().glob(".*.tmp"))) == ("earlier", [])


def zipped(name, data=b"x", mode=0o100644, folder="files"):
    index = {"format_version": 1, "folder": folder, "held": [], "hub": [], "left_out": []}
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr("pack.json", json.dumps(index))
        (entry := zipfile.ZipInfo(name)).external_attr = mode << 16
        archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: zipped("../escaped"), "'../escaped', which could leave"),
        (lambda: zipped("files/../../escaped"), "could leave"),
        (lambda: zipped(str(Path("escaped").absolute())), "could leave"),
        (lambda: zipped("..\\escaped"), "could leave"),
        (lambda: zipped("files/link", b"..", stat.S_IFLNK | 0o777), "has the link"),
        (lambda: zipped("files/a", folder="../.."), "could leave"),
        (lambda: zipped("files/zeros", bytes(1 << 20)), "too large: it unpacks to 1,048,6"),
        (lambda: zipped("files/zeros", bytes(1 << 22)), "too large: it holds 4,194,3"),
        (lambda: zipped("pack.json/below"), "cannot unpack"),
        (lambda: Path("bad.zip").write_text("no zip"), "is not a pack"),
        (lambda: zipfile.ZipFile("bad.zip", "w").close(), "has no pack.json"),
    ],
)
def test_a_bad_pack_is_refused_with_the_cause_and_leaves_nothing(write, cause, doppler, monkeypatch, temporary):
    monkeypatch.setattr(pack_module, "SMALL_PACK_BYTES", 1 << 16)
    monkeypatch.setattr(pack_module, "MAX_PACK_BYTES", 1 << 21)
    write()
    status, _, err = doppler("replay", "bad.zip")
    assert (status, cause in err) == (2, True), err
    assert (list(Path().rglob("*escaped")), list(temporary.iterdir())) == ([], [])


def test_our_own_pack_never_grows_too_much(configure, monkeypatch):
    monkeypatch.setattr(pack_module, "SMALL_PACK_BYTES", 1 << 16)
    run = de.run(configure(write_graded("a.jsonl", "1"), *SHORT))
    (run.dir / "zeros").write_bytes(bytes(1 << 22))
    assert de.replay(de.pack(run, "r.zip").path)


@pytest.fixture
def interrupting(monkeypatch):
    """Makes the next run or sweep break off after so many rows."""

    def after(count):
        append, left = ResultsWriter.append, iter(range(count))

        def failing(writer, row):
            if next(left, None) is None:
                monkeypatch.setattr(ResultsWriter, "append", append)
                raise KeyboardInterrupt
            append(writer, row)

        monkeypatch.setattr(ResultsWriter, "append", failing)
        return pytest.raises(KeyboardInterrupt)

    return after


def test_a_run_resumes_in_a_moved_project(project, configure, interrupting):
    with interrupting(2):
        de.run(configure(*project, ONE))
    shutil.move("project", "moved")
    assert de.resume("moved/out/s").metrics["resumed_samples"] == 2
    assert str(de.replay("moved/out/s")) == "identical (3 samples)"


def test_a_sweep_resumes_in_a_project_that_moved_twice(project, experiment, interrupting):
    with interrupting(4):
        de.sweep(experiment, [*project, BOTH, "task.samples=1,2"])
    receipt = Path("project/out/s/0/receipt.json").read_bytes()
    shutil.move("project", "temporary/once")
    with interrupting(6):
        de.resume("temporary/once/out/s")
    shutil.move("temporary/once", "twice")
    assert [job["resumed_samples"] for job in de.resume("twice/out/s").summary] == [0, 1, 1, 0]
    assert Path("twice/out/s/0/receipt.json").read_bytes() == receipt
    de.pack("twice/out/s", "s.zip", with_model=True)
    shutil.rmtree("twice")
    assert de.replay("s.zip")


def test_notes_and_tags_are_kept_and_shown_and_change_no_hash(configure, doppler):
    plain, noted = de.run(configure()), de.run(configure("notes='<b>Why not?'", "tags=[paper,2]"))
    assert (de.load(noted.dir).config.notes, de.load(noted.dir).config.tags) == ("<b>Why not?", ("paper", 2))
    assert all(plain.receipt[key] == noted.receipt[key] for key in ("config_sha256", "requested_sha256"))
    assert doppler("diff", plain.dir, noted.dir)[0] == 0
    saved = noted.dir / "config.yaml"
    saved.write_text(saved.read_text().replace("Why not?", "Seen later"))
    assert de.replay(noted)
    assert "&lt;b&gt;Seen later" in de.report(noted).read_text()
