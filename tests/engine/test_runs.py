"""Run folders."""

import hashlib
import json
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from doppler_engine.engine.records import PROMPT_RECORD
from doppler_engine.experiments.run import Watcher
from doppler_engine.loading import model_cache
from doppler_engine.tasks.data.records import read_records
from tests.support.adapters import using, write_peft
from tests.support.runs import run_watched
from tests.support.tiny import write_records

RECORDS = [
    {"prompt": "${HOME} ??? é\u2028", "id": "first", "metadata": {"topic": ["a"]}},
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"token_ids": [1, 2, 3], "stream": 4},
]


def read_json(run_dir, name):
    return json.loads((run_dir / name).read_text())


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_a_run_folder_is_complete_and_its_config_repeats_it(backend, configure, checkpoints, tmp_path, monkeypatch):
    settings = [write_records(RECORDS), "task.samples=2", "sampling.temperature=1.0", "sampling.top_logprobs=2"]
    run = de.run(configure(backend, *settings))
    assert sorted(path.name for path in run.dir.iterdir()) == [
        "config.yaml",
        "metrics.json",
        "receipt.json",
        "results.jsonl",
    ]
    lines = [json.loads(line) for line in (run.dir / "results.jsonl").read_bytes().splitlines()]
    assert lines == [vars(result) for result in run.results]
    assert [(line["id"], line["sample"]) for line in lines] == [(name, n) for name in ("first", 1, 2) for n in (0, 1)]
    assert (lines[0]["prompt"], lines[0]["metadata"]) == (RECORDS[0]["prompt"], {"topic": ["a"]})

    receipt = read_json(run.dir, "receipt.json")
    for content, schema in (
        (receipt, "receipt.json"),
        (run.metrics, "metrics.json"),
        *((line, "result.json") for line in lines),
    ):
        assert find_faults(content, schema) == []
    assert read_json(run.dir, "metrics.json") == run.metrics
    assert run.metrics["generated_tokens"] == sum(
        len(line["token_ids"]) + (line["finish_reason"] == "stop") for line in lines
    )
    assert run.metrics["prompt_tokens"] + run.metrics["cached_prompt_tokens"] == sum(
        len(line["prompt_token_ids"]) for line in lines
    )
    assert (receipt["status"], receipt["results_sha256"]) == ("complete", sha256(run.dir / "results.jsonl"))
    read = [*checkpoints("plain").iterdir(), tmp_path / "prompts.jsonl"]
    assert {file["path"]: file["sha256"] for file in receipt["files"]} == {str(path): sha256(path) for path in read}
    undecided = [line.split() for line in (run.dir / "config.yaml").read_text().splitlines() if "auto" in line.split()]
    assert undecided == [["num_pages:", "auto"]]  # a size is chosen again, for the memory that is free then

    monkeypatch.chdir(tmp_path.parent)
    again = de.run(de.load_config(run.dir / "config.yaml", [f"output.dir='{tmp_path}/again'"]))
    repeated = read_json(again.dir, "receipt.json")
    for key in ("config_sha256", "results_sha256", "files", "kernels", "device"):
        assert repeated[key] == receipt[key]
    assert [each["key"] for each in repeated["decisions"]] == ["kv_cache.num_pages"]


def test_the_config_digest_follows_the_settings(configure):
    assert (
        len({read_json(de.run(configure(f"seed={seed}")).dir, "receipt.json")["config_sha256"] for seed in (0, 0, 1)})
        == 2
    )
    assert len(list(Path("runs").iterdir())) == 3


@pytest.mark.parametrize(
    ("override", "records", "words"),
    [
        ("output.dir=.", RECORDS, "never overwrites"),
        ("output.dir=prompts.jsonl", RECORDS, "never overwrites"),
        ("output.dir=prompts.jsonl/below", RECORDS, "cannot write"),
        ("seed=0", [*RECORDS, {"prompt": "x" * 300}], "line 4: .*301 tokens"),
        ("seed=0", [*RECORDS, {"prompt": "x", "id": 1}], "line 4: an earlier record has the id 1"),
        ("seed=0", [{"prompt": "x", "metadata": [{"\ud800": {}}]}], r"line 1: the key '\\ud800' is not valid Unicode"),
        ("seed=0", [], "holds no prompts"),
        ("task.prompts='Hello there'", [], "--prompt"),
    ],
)
def test_a_refused_run_loads_nothing_and_leaves_nothing(override, records, words, configure, monkeypatch):
    monkeypatch.delattr(model_cache, "open_backend")
    with pytest.raises(de.InputError, match=words):
        de.run(configure(write_records(records), override))
    assert [path.name for path in Path.cwd().iterdir()] == ["prompts.jsonl"]


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), "interrupted"), (de.RunError("the GPU fell over"), "failed")]
)
def test_a_broken_run_keeps_its_finished_samples(error, status, configure):
    class Breaking(Watcher):
        def result(self, result):
            if result.id == 1:
                raise error

    whole = de.run(configure(write_records(RECORDS)))
    with pytest.raises(type(error)):
        run_watched(configure(write_records(RECORDS), "output.dir=broken"), Breaking())
    folder = Path("broken")
    assert sorted(path.name for path in folder.glob("[!.]*")) == [
        "config.yaml",
        "receipt.json",
        "results.partial.jsonl",
    ]
    assert (folder / "results.partial.jsonl").read_bytes().splitlines() == (
        whole.dir / "results.jsonl"
    ).read_bytes().splitlines()[:2]
    receipt = read_json(folder, "receipt.json")
    assert (receipt["status"], receipt["results_sha256"], find_faults(receipt, "receipt.json")) == (status, None, [])


def test_equal_prompts_draw_a_warning(configure, caplog):
    de.run(configure("task.prompts=[a,b]", "sampling.temperature=1.0"))
    assert "task.samples" not in caplog.text
    de.run(configure("task.prompts=[a,b,a]", "sampling.temperature=1.0"))
    assert "task.samples" in caplog.text


def test_equal_prompts_under_other_adapters_draw_none(configure, caplog):
    records = write_records([{"prompt": "a"}, {"prompt": "a", "adapters": []}])
    first, second = de.run(configure(records, using(write_peft("lora")), "sampling.temperature=1.0")).results
    assert first.token_ids != second.token_ids
    assert "task.samples" not in caplog.text


def test_a_tsv_file_of_one_column_may_hold_commas():
    (path := Path("prompts.tsv")).write_text("prompt\nOne, two; three\n")
    assert list(read_records(path, PROMPT_RECORD)) == [(2, {"prompt": "One, two; three"})]


def test_bench_counts_what_it_times(backend, checkpoints):
    settings = ["task=bench", "task.prompt_tokens=40", "task.sequences=3", "task.repeats=2", "sampling.max_tokens=5"]
    settings += [
        backend,
        f"model.source='{checkpoints('plain')}'",
        "scheduler.max_batch=12",
        "scheduler.prefill_chunk=64",
    ]
    warm, cold = (de.run(de.load_config(None, [*settings, f"task.warmup_seconds={seconds}"])) for seconds in (0.05, 0))
    assert warm.results == cold.results
    assert len({tuple(result.prompt_token_ids) for result in warm.results}) == 6
    metrics, kernels = warm.metrics, de.load_config(warm.dir / "config.yaml").kernels.name
    assert find_faults(metrics, "metrics.json") == []
    assert (metrics["prompt_tokens"], metrics["cached_prompt_tokens"], metrics["generated_tokens"]) == (240, 0, 30)
    assert metrics["cache_bytes"] == 512 * 2 * 2 * 24 * 2
    for repeat in metrics["repeats"]:
        assert repeat["time_to_first_token_seconds"] < 120 / repeat["prefill_tokens_per_second"]
        # A step of three tokens reads all weights but the embedding, and 42.5 cached tokens for each on average.
        step_bytes = 3e9 * repeat["decode_gb_per_second"] / repeat["decode_tokens_per_second"]
        weight_count = 2 * 72 * (72 + 24 + 24 + 72 + 3 * 101) + 277 * 72
        widened = {"compiled": 2 * 72 * 101, "numpy": weight_count, "wgsl": 0}[kernels]  # 101 inputs make no pairs
        assert step_bytes == pytest.approx(2 * (weight_count + widened) + 3 * 42.5 * 192, rel=0.02)


def test_a_prompts_file_edited_during_the_run_fails_it(configure):
    class Editing(Watcher):
        def started(self, device, sample_count, folder):
            write_records(RECORDS[:2])

    with pytest.raises(de.RunError, match=r"edited during the run: .*prompts\.jsonl"):
        run_watched(configure(write_records(RECORDS)), Editing())


def test_the_receipt_of_a_run_on_numpys_kernels_names_the_build_of_blas(configure):
    driver = read_json(de.run(configure("kernels=numpy")).dir, "receipt.json")["device"]["driver"]
    builds = [f"{each['internal_api']} {each['version']}" for each in threadpool_info() if each["user_api"] == "blas"]
    assert driver.startswith(tuple(builds) or "the system's BLAS")
