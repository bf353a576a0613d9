"""Probes, the kernel trace, the finiteness guard and the load on experts."""

import json
import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from doppler_engine.config.schema import find_faults
from doppler_engine.config.sections import StageName
from doppler_engine.engine.probes import probes as probes_module
from tests.support import tiny
from tests.support.families import WINDOW, recorded, seeded_tensor, write_family
from tests.support.marks import hardware, thorough
from tests.support.probes import probe, probes, stages_of

PROMPTS = [tiny.token_prompt(WINDOW + 5), tiny.token_prompt(3)]
SMALL = ["sampling.max_tokens=4", "sampling.stop_token_ids=[]", "scheduler.max_batch=1", "scheduler.prefill_chunk=16"]
BETWEEN_THEM_EVERY_STAGE = ("gemma2", "gpt_oss", "lfm2", "qwen3_5")


def run(folder, *changes):
    return de.run(tiny.config(folder, tiny.write_records(PROMPTS), *SMALL, *changes))


def records(finished):
    return [json.loads(line) for line in (finished.dir / "probes.jsonl").read_text().splitlines()]


def test_some_family_has_each_stage(checkpoints):
    assert {stage for name in BETWEEN_THEM_EVERY_STAGE for stage in stages_of(checkpoints(name))} == set(
        get_args(StageName)
    )


@pytest.mark.parametrize("name", [thorough("gpt_oss"), thorough("qwen3_5")])
def test_every_stage_agrees_across_backends_and_no_bit_of_the_result_changes(name, adapter, checkpoints):
    folder, caught = checkpoints(name), []
    everything = [
        probes(*map(probe, stages_of(folder))),
        "diagnostics.finiteness_guard=true",
        "diagnostics.trace={max_steps:1}",
    ]
    for backend in ("backend=numpy", "backend=wgpu"):
        plain, watched = (run(folder, backend, "kv_cache.dtype=f32", *extra) for extra in ([], everything))
        assert (watched.dir / "results.jsonl").read_bytes() == (plain.dir / "results.jsonl").read_bytes()
        caught.append(load_file(watched.dir / "probes" / "000000.safetensors"))
    cpu, gpu = caught
    assert {tensor.partition(".")[0] for tensor in cpu} == set(stages_of(folder))
    assert gpu.keys() == cpu.keys()
    for tensor, values in cpu.items():
        peak = np.abs(values[np.isfinite(values)]).max()
        np.testing.assert_allclose(gpu[tensor], values, rtol=0, atol=1e-4 * peak, err_msg=tensor)


def test_records_name_their_sample_layer_position_and_dim(checkpoints):
    wanted = probes(
        probe("embed_out", positions=[0, -1, 4], dims=[5, 2], save="records"),
        probe("logits_final", positions=[-1], save="records"),
        probe("k_proj", layers=[1], positions=[1], dims=[0], save="records"),
    )
    finished = run(checkpoints("mistral"), wanted, "scheduler.max_batch=2")
    assert [find_faults(record, "probe_record.json") for record in records(finished)] == [[]] * len(records(finished))
    short = finished.results[1]
    embeds, logits, keys = (
        [r for r in records(finished) if (r["id"], r["stage"]) == (1, stage)]
        for stage in ("embed_out", "logits_final", "k_proj")
    )
    table = (
        tiny.stored_as(seeded_tensor("model.embed_tokens.weight", (tiny.VOCABULARY, 48)), "BF16").astype("<u4") << 16
    )
    tokens = short.prompt_token_ids + short.token_ids
    assert [(r["position"], r["dim"], r["value"]) for r in embeds] == [
        (position, dim, table.view("<f4")[tokens[position], dim]) for position in (0, 2, 4) for dim in (5, 2)
    ]
    assert max(logits, key=lambda record: record["value"])["dim"] == short.token_ids[0]
    assert [(r["layer"], r["position"]) for r in keys] == [(1, 1)]


def test_what_probes_and_experts_count_does_not_depend_on_steps_that_ran_past_a_stop(backend, checkpoints):
    stops = f"sampling.stop_token_ids=[{','.join(map(str, range(0, 277, 4)))}]"
    settings = [backend, stops, "sampling.max_tokens=30", probes(probe("expert_ids", save="records"))]
    first, second = (run(checkpoints("gpt_oss"), *settings, f"scheduler.run_ahead={steps}") for steps in (1, 5))
    assert {result.finish_reason for result in first.results} == {"stop"}
    assert records(first) == records(second)
    assert first.metrics["experts"] == second.metrics["experts"]
    computed = sum(len(result.prompt_token_ids) + len(result.token_ids) for result in first.results)
    for layer in first.metrics["experts"]:
        chosen = [int(record["value"]) for record in records(first) if record["layer"] == layer["layer"]]
        assert layer["counts"] == np.bincount(chosen, minlength=5).tolist()
        assert len(chosen) == 4 * computed
        assert layer["load_balance_loss"] == pytest.approx(
            5 * ((np.array(layer["counts"]) / len(chosen) - 0.2) ** 2).sum()
        )
    assert find_faults(first.metrics, "metrics.json") == []


def test_scoring_probes_every_token_of_each_window(checkpoints):
    changes = [tiny.write_records([tiny.token_prompt(12)]), "task.window=8", "task.stride=4"]
    finished = de.run(
        tiny.score_config(checkpoints("lfm2"), *changes, probes(probe("logits", dims=[0], save="records")))
    )
    assert [(r["window"], r["position"]) for r in records(finished)] == [(w, p) for w in (0, 1) for p in range(7)]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ([probe("layer_uot")], "probes.0.stage: .*did you mean layer_out"),
        ([probe("router_logits")], "this model has no router_logits; it has embed_out, .*conv_in_proj"),
        ([probe("q_rope", layers=[0])], r"layer 0 has no q_rope, which is in the layers \[1\]"),
        ([probe("logits", layers=[0])], "outside the layers, so use null"),
        ([probe("k_rope", dims=[24])], "k_rope has only 24 dims"),
        ([probe("logits", positions=[256])], "position 256 is past"),
        ([probe("logits", id="__metadata__")], "does not begin with _"),
        ([probe("logits"), probe("logits")], "an earlier probe has the id logits"),
    ],
)
def test_a_probe_that_could_never_fire_is_refused(wanted, message, checkpoints):
    with pytest.raises(de.ConfigError, match=message):
        run(checkpoints("lfm2"), probes(*wanted))


def test_positions_and_keys_that_a_sample_never_reaches(checkpoints, caplog):
    late = probe("embed_out", positions=[10])
    scores = probe("attn_scores", layers=[0], positions=[2], dims=[400, 0])
    finished = run(checkpoints("mistral"), probes(late, scores, probe("logits", positions=[0], save="records")))
    long, short = (load_file(path) for path in sorted((finished.dir / "probes").iterdir()))
    assert (long["embed_out"].shape, short["embed_out"].shape) == ((1, 48), (0, 48))
    assert np.isneginf(short["attn_scores.0"]).tolist() == [[True, False]]
    assert records(finished) == []
    assert re.findall(r"the probe (\w+) caught nothing", caplog.text) == ["logits"]


@pytest.mark.thorough
def test_probes_are_joined_from_shards_and_checked_like_results(checkpoints, doppler, monkeypatch):
    def saved(folder):
        return {path.name: path.read_bytes() for path in (folder / "probes.jsonl", *folder.glob("probes/*"))}

    watched = probes(probe("attn_scores", positions=[-1]), probe("layer_out", dims=[0], save="records"))
    whole = run(checkpoints("mixtral"), watched).dir
    Path("run.yaml").write_text(config_yaml(de.load_config(whole / "config.yaml")))
    assert doppler("sweep", "run.yaml", "seed=0", "sweep.shards=3", "output.dir=sweep")[0] == 0
    job = Path("sweep/0")
    assert saved(job) == saved(whole)
    assert doppler("replay", job, "scheduler.max_batch=2", "scheduler.prefill_chunk=5")[0] == 0
    assert "was not compared" in doppler("replay", job, "--sample", "1")[1]

    (job / "probes" / "000001.safetensors").unlink()
    assert "probes* was edited" in doppler("diff", whole, job)[1]
    assert doppler("sweep", "--resume", "sweep")[0] == 0
    assert saved(job) == saved(whole)

    scores = probes_module._scores
    monkeypatch.setattr(probes_module, "_scores", lambda *arguments: scores(*arguments) + 1)
    for command in (["replay", whole], ["diff", whole, run(checkpoints("mixtral"), watched).dir]):
        status, printed, _ = doppler(*command)
        assert (status, "the probes saw other values" in printed) == (1, True)


def test_the_report_shows_each_layers_experts(checkpoints, doppler):
    finished = run(checkpoints("mixtral"))
    page = Path(doppler("report", finished.dir)[1].strip()).read_text()
    shown = re.findall(r'data-number="(.*?)"', page.partition("Load on experts")[2].partition("</table>")[0])
    assert list(map(float, shown)) == [
        value
        for layer, counts, loss in map(dict.values, finished.metrics["experts"])
        for value in (layer, loss, min(counts), max(counts), np.argmax(counts))
    ]


def test_an_engine_has_nowhere_to_save_a_trace(configure):
    with pytest.raises(de.ConfigError, match=r"use run\(\)"):
        de.Engine(configure("diagnostics=trace"))


def test_the_trace_times_each_kernel_of_the_latest_steps(backend, checkpoints):
    finished = run(checkpoints("mistral"), backend, "diagnostics.trace={max_steps:5}")
    trace = json.loads((finished.dir / "trace.json").read_text())
    assert find_faults(trace, "trace.json") == []
    steps, kernels = ([event for event in trace["traceEvents"] if event["tid"] == track] for track in (1, 2))
    assert [step["args"]["step"] for step in steps] == [4, 5, 6, 7, 8]
    assert [step["name"] for step in steps].count("prompt tokens") == 1
    last = [kernel for kernel in kernels if kernel["args"]["step"] == 8]
    assert sum(kernel["name"].startswith("1.layer_out") for kernel in last) == 1
    assert 0 < sum(kernel["dur"] for kernel in last) <= steps[-1]["dur"] + 1e-3
    if backend == "backend=wgpu":
        known = json.loads((finished.dir / "receipt.json").read_text())["kernels"]
        assert all(kernel["args"]["variant"] in known for kernel in kernels)


def poisoned(tensor, row, value=np.nan):
    def edit(tensors):
        tensors[tensor][row] = value

    return edit


@pytest.mark.parametrize(
    ("tensor", "where"),
    [
        ("model.layers.1.self_attn.o_proj.bias", r"layer 1 \(post_attn\)"),
        ("model.layers.0.mlp.router.bias", r"layer 0 \(layer_out\)"),
        ("lm_head.weight", "logits_final"),
    ],
)
def test_the_guard_names_the_first_layer(tensor, where, backend, tmp_path):
    folder = write_family(tmp_path / "model", "gpt_oss", edit=poisoned(tensor, 2, -np.nan))
    with pytest.raises(
        de.RunError, match=f"prompt 0, after 0 tokens: the first NaN or infinity is in {where} at step 0"
    ):
        run(folder, backend, "kv_cache.dtype=f32", "diagnostics=guard")


def test_the_guard_names_the_step_and_earlier_results_and_probes_are_kept(backend, checkpoints, tmp_path):
    healthy = run(checkpoints("mistral"), backend).results
    token = healthy[1].token_ids[1]
    assert token not in healthy[0].prompt_token_ids + healthy[0].token_ids + healthy[1].token_ids[:1]
    folder = write_family(tmp_path / "model", "mistral", edit=poisoned("model.embed_tokens.weight", token, np.inf))
    with pytest.raises(de.RunError, match=r"prompt 1, after 2 tokens: .* in embed_out at decode step 2, position 4"):
        run(
            folder, backend, "diagnostics=guard", probes(probe("embed_out", dims=[0], save="records")), "output.dir=out"
        )
    assert len((tmp_path / "out" / "results.partial.jsonl").read_text().splitlines()) == 1
    assert json.loads((tmp_path / "out" / "probes.partial.jsonl").read_text().splitlines()[-1])["value"] == "inf"


def test_a_soft_cap_does_not_hide_a_nan(backend, tmp_path):
    folder = write_family(tmp_path / "model", "gemma2", edit=poisoned("model.norm.weight", 0))
    with pytest.raises(de.RunError, match="the logits are NaN or infinite"):
        run(folder, backend)


@pytest.mark.parametrize("backend", [thorough("numpy"), hardware("wgpu")], indirect=True)
@pytest.mark.parametrize("family", [*BETWEEN_THEM_EVERY_STAGE, "gpt_neox", "granitemoehybrid"])
def test_no_op_hides_a_nan_in_its_weights(family, backend, tmp_path):
    def hides(kind):
        def edit(tensors):
            for name in filter(re.compile(kind).fullmatch, tensors):
                tensors[name].fill(np.nan)

        config = tiny.config(write_family(tmp_path / kind, family, edit=edit), backend, "sampling.max_tokens=1")
        try:
            return tiny.generate(config, PROMPTS[1:])
        except de.RunError as error:
            return "the logits are NaN" not in str(error)

    kinds = {re.sub(r"\d+", ".+", name) for name in recorded()[family]["shapes"]}
    assert not list(filter(hides, kinds))
