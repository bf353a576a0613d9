"""task=tune. The choice is tested on given times; nothing here depends on a clock."""

import json
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.config.schema import find_faults
from doppler_engine.config.sections import WgslKernelsConfig
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.tasks.tune.candidates import Measured, Timed, best_kernels, candidates
from tests.support import tiny
from tests.support.marks import hardware

SMALL = ["task=tune", "task.prompt_tokens=[8,40]", "task.sequences=[1,3]", "task.context=20", "task.repeats=1"]
SMALL += ["task.warmup_seconds=0"]
WIDE, NARROW = MatrixFacts(64, 512, 16, 1, 1), MatrixFacts(512, 64, 4, 1, 1)


@pytest.mark.parametrize(("overlap_tokens", "lanes"), [(0, [64, 64, 64]), (4, [32, 32, 64])])
def test_a_rule_can_ask_whether_a_steps_kernels_start_early(overlap_tokens, lanes):
    rules = "kernels.row_lanes=[{when:['overlaps == 1'],lanes:32},{when:[],lanes:64}]"
    kernels = de.load_config(None, ["backend=wgpu", "kernels=portable", rules]).kernels
    matrix = WIDE._replace(overlap_tokens=overlap_tokens)
    assert [matrix.match(kernels.row_lanes, tokens).lanes for tokens in (1, 4, 5)] == lanes


def test_each_matrix_gets_one_number_of_lanes_and_the_quickest_form_at_each_size():
    forms = "task.wgsl.row_product=[{tokens:1,rows:2,unroll:1},{tokens:4,rows:6,unroll:1}]"
    config = de.load_config(
        None, ["task=tune", "backend=wgpu", "kernels=portable", "task.wgsl.row_lanes=[16,32]", forms]
    )
    kernels = to_tree(config.kernels)

    def times(wide, narrow, attention=100):
        rows = {WIDE: wide, NARROW: [narrow] * 3, "attention": [attention] * 3}
        return {
            Measured("generated", part, tokens): time
            for part, row in rows.items()
            for tokens, time in zip((1, 4, 32), row, strict=True)
        }

    trials = candidates(config.task, kernels)
    # 16 lanes have the best single time, and 32 are better on the whole. The narrow matrix gains too little.
    given = [times([50, 99, 99], 99), times([99, 99, 99], 99), times([60, 70, 99], 99), times([99, 80, 50], 99)]
    timed = [Timed(*pair) for pair in zip(trials, given, strict=False)]
    timed += [
        Timed({"decode_attention": {"keys": keys, "heads": 1}}, own)
        for keys, own in ((32, times([1] * 3, 1, 90)), (128, {}))
    ]
    best = from_tree(WgslKernelsConfig, best_kernels(kernels, times([100] * 3, 100), timed, 0.02))
    assert [WIDE.match(best.row_product, tokens).rows for tokens in (1, 4, 5, 99)] == [2, 2, 6, 6]
    assert [matrix.match(best.row_lanes, 1).lanes for matrix in (WIDE, NARROW)] == [32, 64]
    assert NARROW.match(best.row_product, 9) == NARROW.match(config.kernels.row_product, 9)
    assert best.decode_attention.keys == 32


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["numpy", hardware("wgpu")])
def test_the_tuned_file_is_a_kernels_config(device, doppler, checkpoints):
    lists = ["row_lanes=[32]", "decode_attention=[]", "prefill_attention=[]"]
    lists += ["tiled_product=[{tokens:512,rows:512,depth:8,thread_tokens:2,thread_rows:2}]"]
    few = [*(f"task.wgsl.{each}" for each in lists), "task.min_gain=0", "output.dir=tuning"]
    few += ["kernels=portable"] * (device == "wgpu")  # which has tiles for a small step
    assert doppler("run", *tiny.overrides(checkpoints("plain")), *SMALL, *few, f"backend={device}")[0] == 0
    metrics = json.loads(Path("tuning/metrics.json").read_text())
    lines = [json.loads(line) for line in Path("tuning/results.jsonl").read_text().splitlines()]
    assert not find_faults(metrics, "metrics.json")
    assert not [fault for line in lines for fault in find_faults(line, "trial.json")]
    assert [bool(line["refusal"]) for line in lines] == [not times for times in metrics["trials"]]
    assert (lines[-1]["refusal"] is None) == (device == "numpy")
    assert {"step, 40 prompt tokens", "step, 3 generated tokens"} <= metrics["trials"][0].keys()
    assert doppler("report", "tuning")[0] == doppler("replay", "tuning")[0] == 0

    Path("tuning/mine.yaml").write_text(f"defaults: [base, backend: {device}, kernels: tuned]\n")
    mine = de.load_config("tuning/mine.yaml", [f"model.source='{checkpoints('plain')}'", "sampling.max_tokens=4"])
    [tuned], [stock] = (
        tiny.generate(each, [tiny.token_prompt(9)]) for each in (mine, tiny.config(checkpoints("plain")))
    )
    assert tuned.logprobs == pytest.approx(stock.logprobs[:4], abs=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [("task.sequences=[99]", "needs scheduler.max_batch to be at least 99"), ("diagnostics.trace=null", "the trace")],
)
def test_what_cannot_be_timed_is_refused(change, message):
    with pytest.raises(de.ConfigError, match=message):
        de.load_config(None, ["task=tune", "scheduler.max_batch=32", change])
