"""The energy row head, and its files."""

import json
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from tests.energy.support import config

MAIN = {"featureIds": ["a", "b", "c"], "weights": [0.5, -1.0, 2.0], "bias": 0.25}
TREE = {"featureIds": ["c", "d"], "weights": [1.5, 0.25], "bias": -1.0, "scale": 3.0}
MANIFEST = {"modelType": "ebrm-diffusion", **MAIN, "treeHead": TREE}
FEATURES = [{"a": 1, "b": 0.5, "c": -2, "d": 0}, {"d": 4, "c": 1.75, "b": -1, "a": 0}, dict.fromkeys("abcd", 0.125)]
ROWS = [{"features": features} for features in FEATURES]


def head_config(*overrides, manifest=MANIFEST, rows=ROWS):
    Path("head.json").write_text(json.dumps(manifest))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config("backend=numpy", "manifest=head.json", "data=rows.jsonl", *overrides, task="energy_head")


@pytest.mark.parametrize(
    ("name", "activation", "dtype", "tolerance"),
    [
        ("main", "sigmoid", "f32", 1e-6),
        ("tree", "sigmoid", "f32", 1e-6),
        ("tree", "linear", "f32", 1e-6),
        ("main", "linear", "f16", 2e-3),
    ],
)
def test_scores_have_their_closed_form(backend, name, activation, dtype, tolerance):
    settings = (f"head={name}", f"activation={activation}", f"task.dtype={dtype}", "energy_scale=0.5")
    lines = de.run(head_config(backend, *settings)).results
    head = TREE if name == "tree" else MAIN | {"scale": 1}
    weights, features = np.array(head["weights"]), [[row[key] for key in head["featureIds"]] for row in FEATURES]
    relaxed = weights + (1 - 0.08) ** 3 * (features - weights)
    energies = ((relaxed - weights) ** 2).mean(axis=1)
    logits = relaxed @ weights + head["bias"] - 0.5 * energies
    scores = head["scale"] * logits if activation == "linear" else (head["scale"] / (1 + np.exp(-logits))).clip(0, 1)
    for field, expected in (("energy", energies), ("logit", logits), ("score", scores)):
        assert [getattr(line, field) for line in lines] == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert [line.rank for line in lines] == [3, 1, 2]


def test_ties_go_by_id_in_any_locale_and_huge_logits_stay_finite():
    rows = [{"id": name, "features": [1, 2, 3], "metadata": [name]} for name in ("é", "a", "Z", 10, 9)]
    lines = de.run(head_config(rows=[{"id": "far", "features": [0, 0, -1e6]}, *rows])).results
    assert [line.id for line in sorted(lines, key=lambda line: line.rank)] == [9, 10, "Z", "a", "é", "far"]
    assert (lines[0].score, lines[1].metadata) == (0, ["é"])
    assert [find_faults(vars(line), "energy_row.json") for line in lines] == [[]] * 6


def test_replay_reads_the_files_again(doppler):
    folder = de.run(head_config()).dir
    assert doppler("replay", folder, "--sample", "1")[:2] == (0, "identical (1 sample)\n")
    Path("head.json").write_text(json.dumps(MANIFEST | {"bias": 1}))
    status, out, _ = doppler("replay", folder)
    assert status == 1
    assert "head.json changed" in out


@pytest.mark.parametrize(
    ("overrides", "changes", "rows", "words"),
    [
        ([], {}, [], "holds no rows"),
        ([], {}, [{"features": [1, 2]}], "line 1: features lists 2 values, but the head has 3"),
        ([], {}, [*ROWS, {"features": {"a": 1, "c": 1}}], "line 4: features lacks 'b'"),
        ([], {}, [{"features": [1, float("nan"), 2]}], "nan is not a finite number"),
        ([], {}, [{"features": {"a": 1, "b": -1e31, "c": 2}}], "features.b must be a number >="),
        ([], {}, [{"features": [1, True, 3]}], "features.1 must be a number"),
        ([], {}, [{"features": [1, "2", 3]}], "features.1 must be a number"),
        ([], {}, [ROWS[0], ROWS[0] | {"id": 0}], "the id 0 too"),
        ([], {"treeHead": TREE | {"weights": [1]}}, ROWS, "the tree head has 1 weights for 2"),
        ([], {"weights": [1, None, 2]}, ROWS, "weights.1 must be a number"),
        (["head=local"], {}, ROWS, r"no local head \(it has: main, tree\)"),
        (["step_size=2"], {}, ROWS, "a step below 2"),
        (["task.dtype=f16"], {}, [{"features": [1, 1e5, 2]}], "line 1: 100000 is beyond the 65504"),
    ],
)
def test_bad_input_is_refused(overrides, changes, rows, words):
    with pytest.raises(de.InputError, match=words):
        de.run(head_config(*overrides, manifest=MANIFEST | changes, rows=rows))


def test_check_reads_the_files(doppler):
    head_config(rows=[])
    status, _, err = doppler("check", "task=energy_head", "task.problem={manifest:head.json,data:rows.jsonl}")
    assert status == 2
    assert "holds no rows" in err


def test_a_logit_that_overflows_fails_the_run():
    with pytest.raises(de.RunError, match="row 0 overflowed"):
        de.run(head_config(manifest=MANIFEST | {"weights": [1e30, 0, 0]}, rows=[{"features": [1e30, 0, 0]}]))
