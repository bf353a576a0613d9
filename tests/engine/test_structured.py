"""task=structured, from the config to the run folder."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.config.load import config_sha256, config_yaml
from doppler_engine.config.schema import find_faults
from doppler_engine.config.sections import ReasoningConfig
from doppler_engine.experiments.diff import config_changes
from tests.support import tiny
from tests.support.forms import SCHEMAS, closed, count_stops, integer, sample_together
from tests.support.sweeps import column, results

# Random weights would seldom close a string or a list.
CLOSERS = {ord('"'): 3.0, ord("}"): 2.0, ord("]"): 2.0, ord(","): 1.0}
POINT = closed(x=integer(0, 99), y=integer(0, 99))


@pytest.fixture(scope="module")
def stock(checkpoints):
    return tiny.config(checkpoints("plain"), "task=structured", "task.regex=a", "sampling.temperature=1.0")


def changed(config, **sections):
    """Composing each config anew would take most of these tests' time."""
    sections["task"] = {"regex": None} | sections.get("task", {})
    return replace(config, **{name: replace(getattr(config, name), **values) for name, values in sections.items()})


def one(config, **sections):
    [result] = tiny.generate(changed(config, **sections), ["Go"])
    return result


@pytest.mark.thorough
def test_200_samples_over_10_schemas(stock):
    config = changed(stock, task={"schema": {}, "samples": 20}, sampling={"max_tokens": 80, "logit_bias": CLOSERS})
    groups = sample_together(config, SCHEMAS.items())
    stops = [count_stops(*pair) for pair in zip(groups, SCHEMAS.values(), strict=True)]
    assert min(stops) >= 5
    assert all(len({result.text for result in group}) >= 15 for group in groups)


@pytest.mark.hub
@pytest.mark.hardware
def test_200_samples_over_10_schemas_on_smollm2():
    settings = ["task=structured", "task.schema={}", "task.samples=20", "sampling.temperature=1.0", "backend=numpy"]
    config = de.load_config(None, [*settings, "sampling.max_tokens=64", "task.max_whitespace=1"])
    groups = sample_together(config, [(f"{text} Answer in JSON.", schema) for text, schema in SCHEMAS.items()])
    stops = [count_stops(*pair) for pair in zip(groups, SCHEMAS.values(), strict=True)]
    print("ended in stop, of 20 for each schema:", stops)
    assert min(stops) >= 5


def test_bytes_depend_on_neither_the_batch_nor_its_other_grammars(backend, configure):
    filters = {"top_k": 30, "top_p": 0.95, "repetition_penalty": 1.2, "logit_bias": CLOSERS, "top_logprobs": 2}
    base = configure(backend, "task=structured", "task.regex=a", "sampling.temperature=1.0", "sampling.max_tokens=20")
    config = changed(base, task={"schema": {}}, sampling=filters)
    requests = [*list(SCHEMAS.items())[2:5], ("free", None), ("point", POINT), ("also free", None)]
    together = sample_together(config, requests)
    assert {result.finish_reason for [result] in together} == {"stop", "length"}
    for [result], (_, schema) in zip(together, requests, strict=True):
        assert schema is None or count_stops([result], schema) == result.valid
    other = {"kv_cache": {"prefix_cache": False}, "scheduler": {"run_ahead": 2}}
    if backend == "backend=numpy":  # on a GPU, other sizes would compile every kernel again
        other |= {"backend": {"threads": 1}, "scheduler": {"max_batch": 1, "prefill_chunk": 7}}
    assert sample_together(changed(config, **other), requests[::-1])[::-1] == together
    assert sample_together(config, requests[:1]) == together[:1]


def test_a_form_that_allows_the_free_choice_changes_no_token_or_logprob(stock, configure):
    letters = {"temperature": 0.0, "logit_bias": dict.fromkeys(range(97, 123), 50.0), "top_logprobs": 3}
    plain = configure()
    [free] = tiny.generate(replace(plain, sampling=replace(plain.sampling, **letters)), ["Go"])
    held = one(stock, task={"regex": "[a-z]{12}"}, sampling=letters)
    assert (held.token_ids, held.logprobs, held.top_logprobs) == (free.token_ids, free.logprobs, free.top_logprobs)
    assert (held.output, held.finish_reason) == (free.text, "stop")


@pytest.mark.parametrize("stop", [tiny.EOS, tiny.TURN])
def test_an_eager_stop_token_waits_for_a_whole_value_and_padding_is_never_drawn(stop, stock):
    sampling = {"stop_token_ids": (tiny.EOS, tiny.TURN), "logit_bias": {stop: 50.0, tiny.VOCABULARY - 1: 100.0}}
    result = one(stock, task={"regex": "[0-9]{3,}"}, sampling=sampling)
    assert (len(result.token_ids), result.finish_reason, result.output) == (3, "stop", result.text)


def test_a_model_that_prefers_white_space_still_ends(stock):
    sampling = {"logit_bias": {ord(" "): 100.0}, "max_tokens": 60}
    result = one(stock, task={"schema": closed(a={"const": 1}), "max_whitespace": 2}, sampling=sampling)
    assert (result.text, result.output) == ('{  "a"  :  1  }', {"a": 1})


@pytest.mark.parametrize(
    ("section", "name", "limit"),
    [("sampling", "max_tokens", 5), ("task", "max_output_chars", 5), ("kv_cache", "max_seq_len", 8)],
)
def test_output_cut_off_by_a_limit_is_not_valid_even_if_it_would_parse(section, name, limit, stock):
    def with_limit(value):
        sections = {"task": {"schema": integer(10**5, 10**6 - 1) if value > limit else {"type": "integer"}}}
        sections["sampling"] = {"logit_bias": {ord("7"): 100.0}}
        sections[section] = sections.get(section, {}) | {name: value}
        return one(stock, **sections)

    cut, whole = with_limit(limit), with_limit(limit + 1)
    assert (cut.text, cut.finish_reason, cut.valid, cut.output) == ("77777", "length", False, None)
    assert cut.error == f"cut off by {section}.{name}={limit}"
    assert (whole.finish_reason, whole.output) == ("stop", 777777)


def test_what_only_the_second_check_catches_is_marked_invalid(stock):
    # To the grammar é is no letter, and to jsonschema it is one.
    schema = {"type": "string", "pattern": r"^\W$"}
    result = one(stock, task={"schema": schema}, sampling={"logit_bias": dict.fromkeys("é".encode(), 100.0)})
    assert (result.text, result.finish_reason, result.valid, result.output) == ('"é"', "invalid", False, None)
    assert result.error.startswith("fails the schema at #:")


def test_a_dead_end_fails_its_own_sample_and_no_other(stock):
    endless = closed(a={"$ref": "#/$defs/loop"}) | {"$defs": {"loop": {"$ref": "#/$defs/loop"}}}
    config = changed(stock, task={"schema": {}, "max_whitespace": 0})
    [stuck], [other] = sample_together(config, [("Go", endless), ("Go", {"const": [1]})])
    assert (stuck.finish_reason, stuck.error) == ("invalid", "no token leads to a text that fits")
    assert other.output == [1]


def test_a_stream_gives_the_answer_and_fails_if_it_is_cut_off(stock):
    with de.Engine(changed(stock, task={"choices": ("short", "far too long for it")})) as engine:
        batch = engine.generate([f"prompt {number}" for number in range(12)])
        valid, cut = (next(result for result in batch if result.valid is wanted) for wanted in (True, False))
        assert "".join(engine.stream(valid.prompt)) == valid.output == "short"
        with pytest.raises(de.RunError, match=r"cut off by sampling\.max_tokens=12"):
            list(engine.stream(cut.prompt))


def thinking(stock, end, budget, **sampling):
    task = {"choices": ("yes", "no"), "max_output_chars": 3, "reasoning": ReasoningConfig(end, budget)}
    return one(stock, task=task, sampling={"max_tokens": 40, **sampling})


def test_reasoning_is_free_until_the_model_closes_it(stock):
    # The stop token would win at once if the answer were not still to come.
    bias = {ord("h"): 30.0, ord("m"): 30.0, tiny.BOS: 28.0, tiny.EOS: 100.0, tiny.VOCABULARY - 1: 100.0}
    for end in ("<s>", "hmm"):
        result = thinking(stock, end, None, logit_bias=bias, frequency_penalty=0.5, max_tokens=60)
        assert re.fullmatch("([hm]|<s>)+", result.reasoning)
        assert "".join(result.token_texts) == result.reasoning + end + result.text
        assert (result.reasoning_finish_reason, result.valid) == ("stop", True)


def test_reasoning_that_runs_out_is_closed_by_force_or_leaves_no_answer(stock):
    bias = {ord("h"): 100.0}
    forced, endless = (thinking(stock, "</t>", budget, logit_bias=bias) for budget in (6, None))
    assert "".join(forced.token_texts) == f"hhhhhh</t>{forced.output}"
    assert (forced.reasoning, forced.reasoning_finish_reason, forced.valid) == ("hhhhhh", "length", True)
    assert (endless.reasoning, endless.text, endless.finish_reason, endless.valid) == ("h" * 40, "", "length", False)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({}, "task.schema: is null, as are"),
        ({"task": {"regex": "a", "choices": ("a",)}}, "task.choices: cannot go with task.regex"),
        ({"task": {"schema": "/absent.json"}}, "task.schema: cannot read /absent.json"),
        ({"task": {"schema": {"not": {}}}}, "task.schema: #/not: cannot be enforced"),
        ({"task": {"choices": ("a  b",), "max_whitespace": 1}}, "task.choices: 'a  b' has more white space"),
        ({"task": {"regex": "a"}, "sampling": {"stop": ("}",)}}, "sampling.stop: must be []"),
        ({"task": {"regex": "a"}, "sampling": {"stop_token_ids": ()}}, "sampling.stop_token_ids: is empty"),
        ({"task": {"regex": "a"}, "sampling": {"stop_token_ids": (10,)}}, "token 10 is ordinary text"),
        ({"task": {"regex": "a", "reasoning": ReasoningConfig("</s>", None)}}, "holds the stop token 257"),
        ({"task": {"regex": "a", "reasoning": ReasoningConfig("x", 12)}}, "leaves none of sampling.max_tokens=12"),
        ({"task": {"regex": "a", "max_output_chars": "auto"}}, "has no structured_json_head.max_output_chars"),
    ],
)
def test_refusals_come_before_the_weights(sections, message, stock, monkeypatch):
    monkeypatch.delattr("doppler_engine.loading.model.ResolvedModel.graph")
    with pytest.raises(de.ConfigError, match=re.escape(message)):
        de.Engine(changed(stock, **sections))


def test_auto_values_come_from_the_checkpoint_and_are_recorded(stock, tmp_path, configure):
    folder = tiny.write_checkpoint(tmp_path / "model")
    sampling, task = {"max_tokens": "auto", "temperature": "auto"}, {"regex": "a+b", "max_output_chars": "auto"}
    config = changed(stock, model={"source": str(folder)}, sampling=sampling, task=task)
    head = {"max_tokens": 7, "temperature": 0, "max_output_chars": 9}
    tiny.write_json(folder / "generation_config.json", {"structured_json_head": head})
    run = de.run(config)
    saved, receipt = de.load_config(run.dir / "config.yaml"), json.loads((run.dir / "receipt.json").read_text())
    assert (saved.sampling.max_tokens, saved.sampling.temperature, saved.task.max_output_chars) == (7, 0, 9)
    assert config_sha256(saved) == receipt["config_sha256"]
    decided = [each["key"] for each in receipt["decisions"] if "structured_json_head" in each["reason"]]
    assert decided == ["sampling.max_tokens", "sampling.temperature", "task.max_output_chars"]

    tiny.write_json(folder / "generation_config.json", {"structured_json_head": head | {"max_tokens": "many"}})
    with pytest.raises(de.ConfigError, match=r"(?s)sampling\.max_tokens: must be an integer.*structured_json_head"):
        de.run(config)
    with pytest.raises(de.ConfigError, match="can be auto only with task=structured"):
        configure("task=bench", "~task.chat", "sampling.max_tokens=auto")


def test_an_inline_schema_is_saved_and_hashed_in_its_order_and_replaced_whole(stock):
    properties = {"source": {"type": ["null", "string"], "pattern": "^a${1}"}, "no": {"enum": [1.0, "no", None]}}
    config, reordered = (
        changed(stock, task={"schema": {"properties": dict(items)}})
        for items in (properties.items(), reversed(properties.items()))
    )
    Path("saved.yaml").write_text(config_yaml(config))
    assert config_sha256(de.load_config("saved.yaml")) == config_sha256(config) != config_sha256(reordered)
    assert config_changes(config, reordered) == ["task.schema: its keys are in another order"]
    assert de.load_config("saved.yaml", ["task.schema={const: 1}"]).task.schema == {"const": 1}


def test_a_sharded_sweep_with_a_schema_file_is_reported_replayed_and_resumed(stock, doppler):
    tiny.write_json(Path("point.json"), POINT)
    task = {"schema": "point.json", "prompts": ("a", "b", "c"), "max_whitespace": 0}
    Path("run.yaml").write_text(config_yaml(changed(stock, task=task, sampling={"max_tokens": 30})))
    status, out, err = doppler("run", "run.yaml", "output.dir=whole")
    assert (status, out.count('{"x":'), "100.0% valid" in err) == (0, 3, True)
    assert doppler("sweep", "run.yaml", "sampling.max_tokens=30,4", "sweep.shards=2", "output.dir=sweep")[0] == 0
    assert column("sweep", "valid_rate") == [1, 0]
    assert results("sweep")[0] == Path("whole/results.jsonl").read_bytes()
    for line in b"".join(results("sweep")).splitlines():
        assert find_faults(json.loads(line), "result.json") == []
    assert doppler("replay", "sweep/0")[0] == 0
    assert "sampling.max_tokens: 30 -> 4" in doppler("diff", "sweep/0", "sweep/1")[1]
    assert doppler("report", "sweep")[0] == 0
    page = Path("sweep/report.html").read_text()
    assert all(text in page for text in ("valid_rate", ">not valid<", "cut off by sampling.max_tokens=4"))

    tiny.write_json(Path("point.json"), {"const": 1})
    status, out, _ = doppler("replay", "whole")
    assert (status, "point.json changed" in out) == (1, True)
    assert doppler("sweep", "--resume", "sweep")[0] == 0
    assert column("sweep", "valid_rate") == [1, 1]
    tiny.write_json(Path("point.json"), {"not": {}})
    assert doppler("check", "run.yaml")[0] == 2
