"""No cache layout, prefix reuse, parking or speculation changes a byte of the results."""

import json
import shutil
from contextlib import closing
from itertools import count

import pytest

import doppler_engine as de
from doppler_engine.backends.cpu.backend import CpuBackend
from doppler_engine.engine.outputs import start_output
from doppler_engine.engine.request import Prompt, Request
from doppler_engine.experiments.run import Watcher, run_anew
from doppler_engine.loading.model_cache import ModelCache
from tests.support import tiny
from tests.support.families import write_family
from tests.support.marks import hardware, thorough

FAMILY_KINDS = {"dense": "qwen3", "sliding": "gemma3", "recurrent": "qwen3_5"}
_START = tiny.token_prompt(37)["token_ids"]
PROMPTS = [
    tiny.token_prompt(2),
    *({"token_ids": _START + tiny.token_prompt(length)["token_ids"]} for length in (1, 9, 20)),
    *({"token_ids": [5, 6, 7] * repeats} for repeats in (7, 8, 9)),
]
# The bias makes the text repetitive enough for drafts from n-grams to be right at times.
COMMON = [
    "sampling.max_tokens=20",
    "sampling.repetition_penalty=1.1",
    "sampling.frequency_penalty=0.1",
    "sampling.presence_penalty=0.1",
    "sampling.logit_bias={5:6,6:6,7:6,8:3}",
    "sampling.stop_token_ids=[8]",
    "sampling.top_logprobs=1",
    "kv_cache.max_seq_len=80",
    "scheduler.max_batch=4",
    "scheduler.prefill_chunk=32",
]
TEMPERATURES = ("sampling.temperature=0", "sampling.temperature=0.8")
NGRAM = ["speculative=ngram", "speculative.min_ngram=1"]
TREE = ["speculative.tree_draft=true", "speculative.max_rejection_retries=2"]
SCARCE = ["kv_cache.page_size=2", "kv_cache.num_pages=40"]
COLD = ["kv_cache=tiered", "kv_cache.tiering.hot_window=6"]


@pytest.fixture(scope="session")
def drafts(tmp_path_factory):
    """For each family, the overrides for a draft model that is often right and often wrong."""

    def blur(tensors):
        for seed, name in enumerate(tensors):
            tensors[name] = tensors[name] * (1 + tiny.uniform(seed, *tensors[name].shape) / 4)

    folders = {name: write_family(tmp_path_factory.mktemp("draft"), name, edit=blur) for name in FAMILY_KINDS.values()}
    return {name: ["speculative=draft", f"speculative.draft.source='{folder}'"] for name, folder in folders.items()}


def outcomes(folder, *changes):
    """At each temperature, the bytes of the results and the metrics. The second job finds the prefix cache warm."""
    with closing(ModelCache()) as models:
        found = []
        for temperature in TEMPERATURES:
            config = tiny.config(folder, tiny.write_records(PROMPTS), *COMMON, temperature, *changes)
            run = run_anew(config, Watcher(), models)
            found.append(((run.path / "results.jsonl").read_bytes(), run.metrics))
    return [results for results, _ in found], [metrics for _, metrics in found]


def ways(draft, kind):
    """Each with the metric that shows that it took effect."""
    return {
        "warm_prefix_cache": ([], "cached_prompt_tokens"),
        "parking": (SCARCE, "parkings"),
        "ngram": (NGRAM, "accepted_tokens"),
        "chain": (draft, "accepted_tokens"),
        "everything": ([*draft, *(TREE if kind != "recurrent" else []), *SCARCE], "parkings"),
    }


ON_BOTH_BACKENDS = pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *(thorough(kind, backend) for backend in ("numpy", "blas") for kind in FAMILY_KINDS),
        *(hardware(kind, "wgpu") for kind in FAMILY_KINDS),
    ],
    indirect=["backend"],
)


@ON_BOTH_BACKENDS
def test_lossless_ways_give_the_bytes_of_the_plain_run(kind, backend, checkpoints, drafts):
    name = FAMILY_KINDS[kind]
    plain, _ = outcomes(checkpoints(name), backend, "kv_cache.prefix_cache=false")
    assert {json.loads(line)["finish_reason"] for results in plain for line in results.splitlines()} == {
        "stop",
        "length",
    }
    layouts = {
        "contiguous": (
            ["kv_cache=contiguous", *drafts[name], *(TREE if kind != "recurrent" else [])],
            "accepted_tokens",
        ),
        "uncompressed": ([*COLD, "kv_cache.tiering.compression={keys:none,values:none}"], "samples"),
        "gated_off": ([*COLD, "kv_cache.tiering.gating.mode=force_off"], "samples"),
    }
    for way, (changes, evidence) in (ways(drafts[name], kind) | layouts).items():
        results, metrics = outcomes(checkpoints(name), backend, *changes)
        assert results == plain, way
        assert metrics[1][evidence] > 0, way
        assert all(each["accepted_tokens"] < each["drafted_tokens"] for each in metrics if each["drafted_tokens"]), way


@ON_BOTH_BACKENDS
def test_compressed_results_depend_on_nothing_but_the_compression(kind, backend, checkpoints, drafts):
    keys, values = {"dense": ("int8", "int4"), "sliding": ("int4", "int8"), "recurrent": ("none", "int4")}[kind]
    name = FAMILY_KINDS[kind]
    tiered = [backend, *COLD, f"kv_cache.tiering.compression={{keys:{keys},values:{values}}}"]
    alone = [
        "kv_cache.prefix_cache=false",
        "scheduler.max_batch=1",
        "scheduler.prefill_chunk=5",
        "kv_cache.page_size=3",
    ]
    expected, _ = outcomes(checkpoints(name), *tiered, *alone)
    assert expected != outcomes(checkpoints(name), backend, "kv_cache.prefix_cache=false")[0]
    for way, (changes, evidence) in ways(drafts[name], kind).items():
        results, metrics = outcomes(checkpoints(name), *tiered, *changes)
        assert results == expected, way
        assert metrics[1][evidence] > 0, way


@pytest.mark.thorough
def test_each_setting_of_a_draft_has_an_effect(checkpoints, drafts):
    def counts(*changes):
        metrics = outcomes(checkpoints("qwen3"), *drafts["qwen3"], "sampling.logit_bias={5:0,6:0,7:0}", *changes)[1][1]
        return metrics["accepted_tokens"], metrics["drafted_tokens"]

    (accepted, drafted), short = counts(), counts("speculative.num_draft_tokens=1")
    assert short[0] < accepted
    assert counts("speculative.temperature=20")[0] < accepted
    narrow, wide = (counts(*TREE, f"speculative.max_rejection_retries={count}") for count in (1, 8))
    assert accepted / drafted < narrow[0] / narrow[1] < wide[0] / wide[1]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(name, checkpoints):
    """Anything wrong in the draft's own cache or state would show here, as it cannot show in the results."""
    own = ["speculative=draft", f"speculative.draft.source='{checkpoints(name)}'"]
    unpenalised = ["sampling.repetition_penalty=1", "sampling.frequency_penalty=0", "sampling.presence_penalty=0"]
    _, metrics = outcomes(checkpoints(name), *own, *unpenalised, "sampling.stop_token_ids=[]", *SCARCE)
    assert [(each["acceptance_rate"], each["parkings"] > 0) for each in metrics] == [(1.0, True)] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [260, 300])
def test_a_draft_of_another_family_whose_head_differs_in_padding(rows, checkpoints, tmp_path):
    draft = [
        "speculative=draft",
        f"speculative.draft.source={tiny.write_checkpoint(tmp_path / 'draft', vocab_size=rows)}",
    ]
    padding = "sampling.logit_bias={270:8}"
    assert outcomes(checkpoints("lfm2"), *draft, padding)[0] == outcomes(checkpoints("lfm2"), padding)[0]


@pytest.mark.thorough
def test_stop_texts_schemas_probes_and_expert_counts_under_drafts(checkpoints, drafts):
    own = [
        "speculative=draft",
        f"speculative.draft.source='{checkpoints('mixtral')}'",
        "speculative.temperature=0.3",
        *TREE,
    ]
    watch = "diagnostics.probes=[{id:p,stage:layer_out,layers:[1],positions:null,dims:[0],save:records}]"
    structured = ["task=structured", "task.schema=null", "task.regex='[a-f]{3}-([0-9]{2},){4}'", "task.chat=false"]
    for changes in (["sampling.logit_bias={97:5,98:5}", "sampling.stop=[abb]"], structured):
        settings = [tiny.write_records(PROMPTS), "sampling.temperature=0.8", "sampling.max_tokens=30", watch, *changes]
        plain, drafted = (de.run(tiny.config(checkpoints("mixtral"), *settings, *extra)) for extra in ([], own))
        assert "stop" in {result.finish_reason for result in plain.results}
        assert drafted.metrics["accepted_tokens"] > 5
        assert drafted.metrics["experts"] == plain.metrics["experts"]
        for file in ("results.jsonl", "probes.jsonl"):
            assert (drafted.dir / file).read_bytes() == (plain.dir / file).read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (TREE, "tree_draft: a model with recurrent layers"),
        (TREE[:1], "max_rejection_retries: must be at least 1"),
        (TREE[1:], "max_rejection_retries: must be 0 for a chain"),
        (["speculative.draft.source=./nowhere"], "speculative.draft.source: .*nowhere does not exist"),
        (["speculative.draft.source=./other"], "its tokenizer differs from the model's: token 97 is 'b', not 'a'"),
        (["speculative.draft.source=./short"], "max_seq_len: must be at most 64"),
        (["speculative.draft.source=./odd"], r"draft.source: .*set speculative\.draft\.ignore_settings=\[note\]"),
        (["speculative.draft.source=./mute"], " model.tokenizer: .*mute has no tokenizer.json"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(changes, message, checkpoints, drafts, tmp_path):
    tiny.write_small_files(tmp_path / "short", tiny.SETTINGS | {"max_position_embeddings": 64})
    tiny.write_small_files(tmp_path / "odd", tiny.SETTINGS | {"note": "x"})
    (tiny.write_checkpoint(tmp_path / "mute") / "tokenizer.json").unlink()
    tokenizer = tiny.byte_tokenizer()
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    tiny.write_json(tiny.write_checkpoint(tmp_path / "other") / "tokenizer.json", tokenizer)
    with pytest.raises(de.ConfigError, match=message):
        de.Engine(tiny.config(checkpoints("qwen3_5"), *drafts["qwen3_5"], *changes))


def test_a_replay_names_a_changed_file_of_the_draft_model(checkpoints, doppler, tmp_path):
    draft = shutil.copytree(checkpoints("plain"), tmp_path / "draft")
    run = de.run(tiny.config(checkpoints("qwen3"), "speculative=draft", "speculative.draft.source=./draft"))
    assert doppler("replay", run.dir)[0] == doppler("replay", run.dir, "speculative=none")[0] == 0
    tiny.write_checkpoint(draft, edit=lambda tensors: tensors["model.norm.weight"].fill(1))
    status, out, _ = doppler("replay", run.dir)
    assert (status, str(draft / "model.safetensors") in out) == (1, True)


def test_the_receipt_has_the_draft_models_kernels(configure, checkpoints, monkeypatch):
    compile_, numbers = CpuBackend.compile, count()

    def compile_apart(*arguments):
        plan = compile_(*arguments)
        plan.kernel_digests = {f"kernel of plan {next(numbers)}": "0" * 64}
        return plan

    monkeypatch.setattr(CpuBackend, "compile", compile_apart)
    run = de.run(configure("speculative=draft", f"speculative.draft.source='{checkpoints('linear')}'"))
    assert [*json.loads((run.dir / "receipt.json").read_text())["kernels"]] == ["kernel of plan 0", "kernel of plan 1"]


@pytest.mark.parametrize("has_drafts", [False, True])
def test_prompts_scores_and_generated_tokens_share_steps_and_keep_their_bits(backend, has_drafts, checkpoints, drafts):
    changes = [backend, *COMMON, "sampling.stop_token_ids=[]", "scheduler.prefill_chunk=8", "kv_cache.page_size=4"]
    config = tiny.config(checkpoints("qwen3"), *changes, TEMPERATURES[1], *([*drafts["qwen3"], *TREE] * has_drafts))
    with de.Engine(config) as engine:
        core = engine._core
        prompts = [Prompt(number, each["token_ids"], None) for number, each in enumerate(PROMPTS)]
        requests = [Request(prompts[0], 0, core.model.sampling), Request(prompts[3], 0, scored=30)]
        requests.append(Request(prompts[4], 0, core.model.sampling))
        alone = [next(core.results([request])) for request in requests]
        core.rebuild()
        outputs = [start_output(core.model, request) for request in requests]
        for client, output in enumerate(outputs):
            core.add(output, client)
        steps = list(iter(core.step, None))
        assert [output.result for output in outputs] == alone
        assert any(each.generated and len(each.step.targets) for each in steps)

        # The next turn finds the whole answer cached, and scores it as it was drawn.
        cached, tokens = core.stats.cached_prompt_tokens, [*prompts[0].token_ids, *alone[0].token_ids]
        [[scored]] = core.results([Request(Prompt(0, tokens, None), 0, scored=1)])
        assert scored.logprob == alone[0].logprobs[-1]
        assert core.stats.cached_prompt_tokens - cached >= 16
