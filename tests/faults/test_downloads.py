"""Downloads that are cut short, with the real clients and a server on loopback."""

import hashlib
import json
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import snapshot_download

import doppler_engine as de
from doppler_engine.artifacts import hub
from tests.support import gguf_files, tiny

COMMIT = "c" * 40


@pytest.fixture
def site(checkpoints):
    """It serves the tiny checkpoint as the hub would, but only the first half of the file named `cut`."""
    state = SimpleNamespace(files={path.name: path.read_bytes() for path in checkpoints("plain").iterdir()}, cut=None)
    state.forbidden, state.sent = None, []

    def digest(data):
        return hashlib.sha1(data, usedforsecurity=False).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if state.forbidden and state.forbidden in self.path:
                self.send_response(403)
                self.send_header("X-Error-Message", "This token may not read public repositories")
                self.send_header("Content-Length", "0")
                self.end_headers()
                return
            name = unquote(self.path.partition("?")[0].rpartition("/")[2])
            listing = [{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in state.files.items()]
            about = listing if "/tree/" in self.path else {"id": "owner/tiny", "sha": COMMIT}
            body = json.dumps(about).encode() if self.path.startswith("/api/") else state.files[name]
            first, last = (int(end or len(body)) for end in self.headers.get("Range", "bytes=0-")[6:].split("-"))
            body = body[: last + 1]
            self.send_response(206 if first else 200)
            for header in (("Content-Length", len(body) - first), ("ETag", digest(body)), ("X-Repo-Commit", COMMIT)):
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                state.sent.append((name, len(body)))
                self.wfile.write(body[first : len(body) // 2 if name == state.cut else None])

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        server.shutdown()


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_model_that_arrived_in_part_is_not_used_until_it_is_whole(name, site, configure, tmp_path, monkeypatch):
    download = partial(snapshot_download, endpoint=site.url, cache_dir=tmp_path / "cache", token=False)
    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between its attempts
    config, site.cut = tiny.config("owner/tiny", "output.dir=out"), name
    with pytest.raises(de.DopplerError, match=r"owner/tiny.* broke off.*again"):
        de.run(config)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(de.DopplerError, match=r"owner/tiny .*could not be downloaded"):
            de.run(config)
    assert not (tmp_path / "out").exists()
    site.cut = None
    assert de.run(config).results == de.run(configure()).results


@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
def test_a_refusal_by_the_hub_keeps_its_reason(where, site, tmp_path, monkeypatch):
    download = partial(snapshot_download, endpoint=site.url, cache_dir=tmp_path / "cache", token=False)
    monkeypatch.setattr(hub, "snapshot_download", download)
    site.forbidden = where
    with pytest.raises(de.InputError, match="the hub answered 403 for owner/tiny: This token may not read"):
        hub.fetch("owner/tiny", "main", ["config.json"])


def test_an_unsupported_model_is_refused_before_its_weights_download(site, tmp_path, monkeypatch):
    download = partial(snapshot_download, endpoint=site.url, cache_dir=tmp_path / "cache", token=False)
    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "hf_hub_url", partial(hub.hf_hub_url, endpoint=site.url))
    monkeypatch.setattr(hub, "build_hf_headers", dict)
    site.files["config.json"] = json.dumps(tiny.SETTINGS | {"model_type": "llama4_text"}).encode()
    site.files["m.gguf"] = gguf_files.write(tmp_path / "m.gguf", architecture="qwen2moe").read_bytes()
    for source, nearest in (("owner/tiny", "llama"), ("owner/tiny/m.gguf", "qwen3moe")):
        with pytest.raises(de.InputError, match=f"is not supported; the nearest that is: {nearest}"):
            de.run(tiny.config(source))
    assert [each for each in site.sent if each[0].endswith((".safetensors", ".gguf"))] == [("m.gguf", 4096)]


def test_a_full_disk_is_not_blamed_on_the_model(monkeypatch):
    def download(*arguments, local_files_only, **options):
        raise FileNotFoundError if local_files_only else OSError(28, "No space left on device")

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(de.RunError, match=r"cannot write owner/tiny to the hub's cache .*No space left"):
        de.run(tiny.config("owner/tiny"))


def test_a_hot_swap_manifest_that_arrived_in_part_is_not_taken_for_a_bad_one(site, configure, doppler):
    doppler("keygen", "key")
    site.cut = "config.json"
    trust = ["hot_swap=signed", "hot_swap.trusted_signers=[{id:me,public_key:key.public.jwk}]"]
    with de.Engine(configure(*trust)) as engine, pytest.raises(de.InputError, match="the download broke off"):
        engine.hot_swap(f"{site.url}/config.json")


@pytest.fixture
def cached(site, tmp_path, monkeypatch):
    """The repository's folder in a cache that holds only its config.json."""
    download = partial(snapshot_download, endpoint=site.url, cache_dir=tmp_path / "cache", token=False)
    monkeypatch.setattr(hub, "snapshot_download", download)
    site.files["a[1].txt"] = b"a"
    # Elsewhere at first, since the client remembers each listing by its path.
    download("owner/tiny", allow_patterns="config.json", cache_dir=tmp_path / "earlier")
    return (tmp_path / "earlier").rename(tmp_path / "cache") / "models--owner--tiny"


def test_a_listing_that_the_hubs_client_cannot_read_vouches_for_nothing(cached):
    (cached / "trees" / f"{COMMIT}.json").write_text("{")
    assert (hub.fetch("owner/tiny", "main", ["generation_config.json"]) / "generation_config.json").is_file()


def test_files_that_the_hub_cannot_be_asked_for_are_named(cached, monkeypatch, caplog):
    (cached / "trees" / f"{COMMIT}.json").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.fetch("owner/tiny", "main", ["config.json", "manifest.json"])
    assert "whether owner/tiny has manifest.json;" in caplog.text
    with pytest.raises(de.InputError, match=r"cached only in part.*for generation_config\.json\..*snapshots"):
        hub.fetch("owner/tiny", "main", ["config.json", "generation_config.json"])


def test_a_name_is_no_pattern(cached):
    assert (hub.fetch("owner/tiny", "main", ["a[1].txt"]) / "a[1].txt").read_bytes() == b"a"
