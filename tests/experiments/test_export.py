"""`doppler export`."""

import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import doppler_engine as de
from doppler_engine.experiments import export
from tests.support import tiny

FORMULA = '=HYPERLINK("x"), é\n2'


def test_each_format_has_every_row_with_its_swept_keys(experiment, doppler, monkeypatch):
    monkeypatch.setattr(export, "_ROW_GROUP", 1)
    records = [
        {"id": 1, "prompt": FORMULA, "metadata": {"n": 1, "big": 1 << 70}},
        {"id": "b", "prompt": "two", "metadata": {"n": -0.5, "+late": {"deep": [True]}}},
    ]
    sweep = de.sweep(experiment, [tiny.write_records(records), "sampling.max_tokens=1,2", "output.dir=s"])
    for name in ("rows.jsonl", "rows.csv", "rows.parquet"):
        assert doppler("export", "s", name)[:2] == (0, f"{name}: 4 rows\n")
    rows = sweep.rows()
    assert [json.loads(line) for line in Path("rows.jsonl").read_bytes().splitlines()] == rows

    with Path("rows.csv").open(encoding="utf-8", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [(row["job"], row["sampling.max_tokens"], row["prompt"], row["metadata.n"]) for row in cells[2:]] == [
        ("1", "2", f"'{FORMULA}", "1"),
        ("1", "2", "two", "-0.5"),
    ]
    assert json.loads(cells[3]["logprobs"]) == rows[3]["logprobs"]

    table = pq.read_table("rows.parquet").to_pydict()
    for name in ("job", "sampling.max_tokens", "prompt", "token_ids", "logprobs", "metadata.n", "metadata.+late.deep"):
        assert table[name] == [row.get(name) for row in rows]
    assert (table["id"][:2], table["metadata.big"][:2]) == (["1", "b"], [str(1 << 70), None])


def test_it_replaces_an_earlier_export_but_no_result_or_input(configure):
    run = de.run(configure(tiny.write_records(["one"])))
    assert de.export(run, "rows.jsonl") == de.export(run, "rows.jsonl") == 1
    for file, cause in [
        (run.dir / "results.jsonl", "would be lost"),
        ("prompts.jsonl", "would be lost"),
        ("rows.xlsx", r"must end in \.csv"),
    ]:
        with pytest.raises(de.InputError, match=cause):
            de.export(run, file)
    assert de.replay(run)
