"""task.reference. tests/oracle/test_live.py holds its figures to Transformers."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from doppler_engine.config.schema import find_faults
from doppler_engine.engine.core import EngineCore
from tests.support import tiny
from tests.support.probes import probe, probes
from tests.support.sweeps import column, results

QUESTION = {"context": "A context that the choices share, longer than a page: ", "choices": ["yes", "no"], "answer": 1}
RECORDS = [tiny.token_prompt(40), QUESTION, {"text": "More than one window. " * 5}]
SETTINGS = ["task.prompts=prompts.jsonl", "task.window=64", "task.stride=24"]
AGAINST = "task.reference=reference"


@functools.cache
def complete_yaml():
    """Composing takes longer than these runs, so it is done once."""
    return config_yaml(tiny.score_config("model", *SETTINGS)).replace(f"{Path.cwd()}/", "")


def score(folder, *changes):
    Path("score.yaml").write_text(complete_yaml())
    return de.run(de.load_config("score.yaml", [f"model.source='{folder}'", *changes]))


@pytest.fixture
def reference(checkpoints):
    """A run of the plain checkpoint, from a copy that a test may change."""
    tiny.write_records(RECORDS)
    return score(shutil.copytree(checkpoints("plain"), Path("model").absolute()), "output.dir=reference")


def with_rows(count):
    """The plain checkpoint with a head of another height."""

    def resize(tensors):
        plain = tiny.random_tensors(tiny.SETTINGS)
        tensors |= {name: np.resize(plain[name], values.shape) for name, values in tensors.items()}

    return tiny.write_checkpoint(Path("resized").absolute(), vocab_size=count, edit=resize)


def test_the_figures_are_those_of_the_logits_that_probes_see(checkpoints):
    tiny.write_records(RECORDS)
    watched = probes(probe("logits_final"))
    first = score(checkpoints("yarn"), watched, "output.dir=reference")
    second = score(checkpoints("plain"), watched, AGAINST)
    p, q = (
        np.exp(load_file(run.dir / "probes" / "000000.safetensors")["logits_final"].astype(np.float64))
        for run in (first, second)
    )
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    result = second.results[0]
    np.testing.assert_allclose(result.kl_divergences[1:], (p * np.log(p / q)).sum(1), rtol=0, atol=1e-12)
    assert result.top1_agreements == [None, *(p.argmax(1) == q.argmax(1))]
    assert set(result.top1_agreements) == {None, True, False}
    for line in second.results:
        assert find_faults(vars(line), "score.json") == []
        assert [kl is None for kl in line.kl_divergences] == [logprob is None for logprob in line.logprobs]
    counted = [line for line in second.results if line.is_answer is not False]
    for name in ("kl_divergence", "top1_agreement"):
        values = np.array([value for line in counted for value in vars(line)[f"{name}s"] if value is not None], float)
        assert second.metrics[name] == pytest.approx(values.mean())
        assert second.metrics[f"{name}_stderr"] == pytest.approx(values.std(ddof=1) / len(values) ** 0.5)
    assert find_faults(second.metrics, "metrics.json") == []
    assert (first.results[0].kl_divergences, first.metrics.get("kl_divergence")) == (None, None)


@pytest.mark.parametrize("rows", [tiny.TURN + 1, tiny.VOCABULARY, 300])
def test_a_model_agrees_with_itself_whatever_its_padding(rows, reference):
    metrics = score(with_rows(rows), AGAINST).metrics
    assert metrics["kl_divergence"] < 1e-12
    assert metrics["top1_agreement"] == 1


def test_only_a_steps_logits_wait_at_a_time(checkpoints, monkeypatch):
    tiny.write_records(RECORDS)
    score(checkpoints("plain"), "scheduler.prefill_chunk=7", "output.dir=reference")
    step, waiting = EngineCore.step, [0]

    def counting(core):
        outputs = list(core._outputs.values())
        scheduled = step(core)
        waiting.append(sum(len(output.logits) for output in outputs))
        return scheduled

    monkeypatch.setattr(EngineCore, "step", counting)
    score(checkpoints("yarn"), "scheduler.prefill_chunk=5", AGAINST)
    assert max(waiting) == 7


@pytest.mark.thorough
def test_sweeps_shards_replay_resume_and_report(reference, checkpoints, doppler):
    whole = score(checkpoints("yarn"), AGAINST)
    shutil.copy(whole.dir / "config.yaml", "score.yaml")
    space = ["scheduler.prefill_chunk=9", "scheduler.max_batch=1", "sweep.shards=2"]
    assert doppler("sweep", "score.yaml", *space, "output.dir=sweep")[0] == 0
    assert results("sweep") == [(whole.dir / "results.jsonl").read_bytes()]
    assert column("sweep", "kl_divergence_stderr") == [whole.metrics["kl_divergence_stderr"]]
    assert "kl_divergence" in doppler("sweep", "score.yaml", "task.reference=null,reference", "output.dir=both")[1]
    assert column("both", "kl_divergence") == [None, whole.metrics["kl_divergence"]]
    assert column("both", "perplexity") == [whole.metrics["perplexity"]] * 2
    assert doppler("replay", "sweep/0", "--sample", "1:1")[:2] == (0, "identical (1 sample)\n")
    assert "top1_agreement" in Path(doppler("report", "sweep")[1].strip()).read_text()

    tiny.write_checkpoint(Path("model"), rope_theta=600.0)
    status, printed, _ = doppler("replay", whole.dir)
    assert (status, "model/config.json changed" in printed) == (1, True)
    assert doppler("sweep", "--resume", "sweep")[0] == 1
    assert "its model is not the one that ran" in column("sweep", "error")[0]


def swap_two_tokens():
    definition = tiny.byte_tokenizer()
    definition["model"]["vocab"] |= {"Q": ord("Z"), "Z": ord("Q")}
    tiny.write_json(Path("other.json"), definition)
    return ["model.tokenizer=other.json"]


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)
    return []


def other_run(config):
    return [f"task.reference='{de.run(config).dir}'"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: ["task.reference=model"], "not a run folder"),
        (lambda: other_run(tiny.config("model", "sampling.max_tokens=1")), "a run of task=generate"),
        (lambda: other_run(tiny.score_config("model", *SETTINGS, "task.shard={index:0,count:3}")), "one shard"),
        (lambda: ["task.stride=8"], "use task.window=64 task.stride=24"),
        (lambda: append("reference/results.jsonl", "\n"), "results.jsonl was edited"),
        (lambda: append("model/config.json", " "), "not the one that ran: .*config.json changed"),
        (lambda: shutil.rmtree("model") or [], "its model.source: .* does not exist"),
        (lambda: [tiny.write_records([tiny.token_prompt(41), *RECORDS[1:]])], "other tokens: record 0 differs"),
        (lambda: [tiny.write_records(RECORDS[:2])], "only it has the record 2"),
        (lambda: append("prompts.jsonl", json.dumps({"text": "More"})), "only this run has the record 3"),
        (swap_two_tokens, "token 81 is 'Q' there and 'Z' here"),
        (lambda: [f"model.source='{with_rows(tiny.TURN)}'"], r"token 258 \('<\|turn\|>'\) is not padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_reference_is_refused(change, words, reference, checkpoints):
    with pytest.raises(de.ConfigError, match=f"task.reference: .*{words}"):
        score(checkpoints("plain"), AGAINST, "output.dir=refused", *change())
    assert not Path("refused").exists()


def test_check_refuses_a_missing_reference(doppler):
    status, _, message = doppler("check", "task=score", AGAINST)
    assert (status, "task.reference" in message) == (2, True)
