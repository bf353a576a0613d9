"""Hub data sets, with the real clients and a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import socket
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from tests.support import tiny
from tests.support.benchmarks import BENCHMARKS, write_benchmark, write_repository

FIRST, SECOND = "1" * 40, "2" * 40
DATA = {"source": "owner/quiz", "subset": "main", "split": "test"}


def entry(folder, path):
    about = {"path": path.relative_to(folder).as_posix(), "oid": "0" * 40}
    return about | ({"type": "file", "size": path.stat().st_size} if path.is_file() else {"type": "directory"})


def answer(repositories, url, form):
    """The status, headers and body for a request. A repository's last commit is its main branch."""
    parts = [unquote(part) for part in url.path.removeprefix("/api").removeprefix("/datasets/").split("/")]
    name, (action, revision, *inside) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
    if not (commits := repositories.get(name)):
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if not (folder := commits.get(commit := list(commits)[-1] if revision == "main" else revision)):
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    if not (path := folder.joinpath(*inside)).exists():
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
    if action == "resolve":
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(path.read_bytes()).hexdigest()}, path.read_bytes()
    if action == "revision":
        return 200, {}, json.dumps({"id": name, "sha": commit}).encode()
    listed = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
    paths = listed if action == "tree" else filter(Path.exists, (folder / each for each in form["paths"]))
    return 200, {}, json.dumps([entry(folder, each) for each in sorted(paths)]).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    import datasets

    state = SimpleNamespace(repositories={}, requests=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, headers, body = answer(state.repositories, urlsplit(self.path), form)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET  # noqa: N815

        def log_message(self, *arguments):
            pass

    def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up")
        return look_up(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        url = endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}"
        monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", url)
        yield state
        server.shutdown()


@pytest.fixture
def quiz(hub, tmp_path):
    def publish(commit, question):
        splits = {"test": [{"q": question, "a": 1}], "train": [{"q": "Example", "a": 2}]}
        hub.repositories.setdefault("owner/quiz", {})[commit] = write_repository(tmp_path / commit, "main", splits)

    publish(FIRST, "Old")
    return publish


@pytest.mark.plugins
def test_a_run_is_pinned_to_a_commit_and_then_needs_no_hub(hub, quiz, evaluation, tmp_path, monkeypatch):
    run = de.run(evaluation(data=DATA, fewshot={"count": 1, "split": "train"}))
    assert (run.config.task.data.revision, run.results[0].prompt) == (FIRST, "Q: Example\nA: 2\n\nQ: Old\nA:")
    inputs = [file["path"] for file in run.receipt["files"] if file["role"] == "input"]
    assert [Path(path).parts[-3:-1] for path in inputs] == [(FIRST, "main")] * 2
    quiz(SECOND, "New")
    hub.requests = 0
    assert de.replay(run)
    assert hub.requests == 0
    assert de.run(evaluation(data=DATA | {"revision": SECOND})).results[0].prompt == "Q: New\nA:"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine's"))
    assert de.replay(run)


@pytest.mark.plugins
def test_a_pack_names_the_data_set_and_its_replay_downloads_that_commit(quiz, evaluation, tmp_path, monkeypatch):
    Path("e.yaml").write_text(config_yaml(evaluation(data=DATA, fewshot={"count": 1, "split": "train"})))
    de.pack(de.sweep("e.yaml", ["task.fewshot.count=0,1", "output.dir=s"]), "s.zip")
    with zipfile.ZipFile("s.zip") as pack:
        assert not [name for name in pack.namelist() if name.endswith(".parquet")]
        assert FIRST in pack.read("pack.json").decode()
    quiz(SECOND, "New")
    for folder in ("s", tmp_path / "hub"):
        shutil.rmtree(folder)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine's"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
    assert [verdict.holds for verdict in de.replay("s.zip").verdicts] == [True, True]


@pytest.mark.plugins
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"source": "owner/absent"}, "task.data.source: 'owner/absent' is neither a file nor a data set"),
        ({"revision": "v9"}, "task.data.revision: owner/quiz has no revision 'v9'"),
        ({"subset": "mian"}, "task.data.subset: .*'mian' not found.*main"),
        ({"split": "tset"}, "task.data.split: must be one of test, train, not 'tset'"),
    ],
)
def test_what_the_hub_lacks_is_named(change, words, quiz, evaluation):
    with pytest.raises(de.ConfigError, match=words):
        de.run(evaluation(data=DATA | change))


@pytest.mark.plugins
def test_files_without_a_card_are_found_and_a_card_that_changes_their_reading_is_refused(hub, evaluation, tmp_path):
    card = "---\nconfigs: [{config_name: default, data_files: [{split: test, path: test.csv}], skiprows: 1}]\n---\n"
    for commit in (FIRST, SECOND):
        (folder := tmp_path / commit).mkdir()
        (folder / "test.csv").write_text("q,a\nHi,1\n")
        hub.repositories.setdefault("owner/table", {})[commit] = folder
    (folder / "README.md").write_text(card)
    data = {"source": "owner/table", "split": "test"}
    assert de.run(evaluation(data=data | {"revision": FIRST})).results[0].prompt == "Q: Hi\nA:"
    with pytest.raises(de.ConfigError, match="is read with `skiprows`"):
        de.run(evaluation(data=data))


@pytest.mark.plugins
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_bundled_benchmark_runs_from_the_hub(name, hub, doppler, checkpoints, tmp_path):
    config = de.load_config(None, [f"experiment={name}"])
    hub.repositories[config.task.data.source] = {FIRST: write_benchmark(tmp_path / "published", name)}
    short = ["task.truncate=true"] if config.sampling else ["task.window=128", "task.stride=64"]
    short += ["sampling.max_tokens=4"] * (name == "gsm8k")
    status, _, err = doppler("run", f"experiment={name}", *tiny.overrides(checkpoints("plain")), *short, "output.dir=r")
    assert status == 0, err
    assert len(de.load("r").results) == len(BENCHMARKS[name][1][config.task.data.split])


def test_without_the_extra_the_message_says_how_to_get_it(evaluation, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(de.ConfigError, match=r"pip install 'doppler-engine\[datasets\]'"):
        de.run(evaluation(data=DATA))
