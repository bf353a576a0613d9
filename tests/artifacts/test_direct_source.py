"""Files that run in place: their manifest, the hub's digests, and digests that are remembered."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.artifacts import digests, hub
from doppler_engine.bundled import CONF
from tests.support import gguf_files, tiny
from tests.support.artifacts import edit_json, flip_bit, sample

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def folder(checkpoints, tmp_path, doppler):
    folder = shutil.copytree(checkpoints("tied_f16_sharded"), tmp_path / "model")
    assert doppler("manifest", folder)[:2] == (0, f"{folder / 'manifest.json'}\n")
    return folder


def test_a_manifest_covers_every_file_and_survives_a_move(folder, checkpoints, tmp_path, doppler):
    moved = folder.rename(tmp_path / "moved")
    assert doppler("verify", moved)[0] == 0
    assert sample(moved) == sample(checkpoints("tied_f16_sharded"))
    content = json.loads((moved / "manifest.json").read_text())
    direct = content["metadata"]["sourceRuntime"]
    assert {file["path"]: file["hash"] for file in direct["sourceFiles"] + direct["auxiliaryFiles"]} == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in checkpoints("tied_f16_sharded").iterdir()
    }
    table = content["tensors"]["model.embed_tokens.weight"]
    described = (
        '{"groupId":"embed","type":"embed","version":"1.0.0","layerIndex":null,"expertIndex":null,"tensors":[{"name":'
        f'"model.embed_tokens.weight","shard":0,"offset":{table["offset"]},"size":39888,"dtype":"F16","shape":[277,72],'
        '"layout":null}]}'
    )
    assert content["groups"]["embed"]["hash"] == hashlib.sha256(described.encode()).hexdigest()
    assert "exists" in doppler("manifest", moved)[2]


def move_a_tensor(path):
    def edit(content):
        del content["metadata"]["manifestSha256"]
        content["tensors"]["model.norm.weight"]["offset"] -= 2

    edit_json(path, edit)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (SHARD, flip_bit, "expected SHA-256"),
        ("generation_config.json", lambda path: path.write_text("{}"), "expected SHA-256"),
        ("generation_config.json", Path.unlink, "lacks the file"),
        ("chat_template.jinja", Path.touch, "is not in the manifest.json"),
        ("manifest.json", move_a_tensor, "its group head"),
    ],
)
def test_any_change_fails_a_run_and_verify(name, change, words, folder, doppler):
    change(folder / name)
    status, output, _ = doppler("verify", folder)
    assert (status, name in output, words in output) == (1, True, True)
    with pytest.raises(de.InputError, match=words):
        sample(folder)


def test_a_manifest_beside_gguf_files_holds_only_for_its_own(tmp_path, doppler):
    listed, other = (gguf_files.write(tmp_path / name) for name in ("listed.gguf", "other.gguf"))
    with pytest.raises(de.InputError, match=r"give the file, as in .*listed\.gguf"):
        sample(tmp_path)
    assert doppler("manifest", listed)[0] == doppler("verify", tmp_path)[0] == 0
    assert sample(tmp_path) == sample(listed)
    for path in (listed, other):
        flip_bit(path, -100)
    assert doppler("verify", listed)[0] == 1
    assert "states no digests" in doppler("verify", other)[1]


def test_links_into_the_hubs_cache_are_followed_and_state_a_digest(folder, tmp_path, doppler):
    expected, blobs, snapshot = sample(folder), tmp_path / "blobs", tmp_path / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for path in folder.iterdir():
        blob = shutil.copy(path, blobs / hashlib.sha256(path.read_bytes()).hexdigest())
        (snapshot / path.name).symlink_to(Path("../../blobs") / blob.name)
    assert sample(snapshot) == expected
    (snapshot / "manifest.json").unlink()
    flip_bit(snapshot / SHARD)
    with pytest.raises(de.InputError, match=f"{SHARD} is damaged"):
        sample(snapshot)


def test_a_manifest_made_after_a_run_does_not_spoil_its_replay(checkpoints, tmp_path, doppler):
    run = de.run(tiny.config(source := shutil.copytree(checkpoints("plain"), tmp_path / "model")))
    assert doppler("manifest", source)[0] == doppler("replay", run.dir)[0] == 0


def test_a_gated_repository_is_named_with_the_cure(monkeypatch):
    class GatedError(hub.GatedRepoError):
        def __init__(self):
            pass

    def snapshot_download(*arguments, **options):
        raise GatedError

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    with pytest.raises(de.InputError, match="owner/name is gated: accept its terms"):
        sample("owner/name/m.gguf")


def test_pickles_are_never_read(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("plain"), tmp_path / "model")
    for source in (folder, (folder / "model.safetensors").rename(folder / "pytorch_model.bin")):
        with pytest.raises(de.InputError, match="never pickles"):
            sample(source)


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """The names of the files that are hashed, where even a small file gets a note."""
    names, file_digest = [], digests.file_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_NOTED_BYTES", 1)
    monkeypatch.setattr(digests, "file_digest", lambda path, kind: names.append(path.name) or file_digest(path, kind))
    return names


def test_a_warm_start_hashes_no_weights_but_verify_and_replay_do(folder, hashed, doppler, monkeypatch):
    def hashes_during(action):
        hashed.clear()
        action()
        return hashed.count(SHARD)

    def run():
        de.run(tiny.config(folder))

    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 3600)
    assert [hashes_during(run), hashes_during(run)] == [1, 1]
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    assert [hashes_during(run), hashes_during(run)] == [1, 0]
    assert hashes_during(lambda: doppler("verify", folder)) == 1
    assert hashes_during(lambda: doppler("replay", next(Path("runs").iterdir()))) == 1
    for note in Path("cache").rglob("*.json"):
        note.write_text('{"format_version": 1')
    assert [hashes_during(run), hashes_during(run)] == [1, 0]
    flip_bit(folder / SHARD)
    with pytest.raises(de.InputError, match=f"{SHARD} is damaged"):
        run()


def test_the_catalog_pins_commits_and_lists_its_names():
    assert len(de.load_config(None, ["model=smollm2-360m-instruct"]).model.revision) == 40
    with pytest.raises(de.ConfigError) as refusal:
        de.load_config(None, ["model=smollm3"])
    assert all(path.stem in str(refusal.value) for path in (CONF / "model").iterdir())
