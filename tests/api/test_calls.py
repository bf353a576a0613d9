"""An Engine's calls: their settings, scoring, tokens, and wrong arguments."""

import dataclasses
import json
import logging
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from tests.support import tiny
from tests.support.adapters import using, write_peft

PROMPTS = ["Why?", "Tell me a story."]
RECORDS = [
    {"context": "Bees make", "continuation": " honey"},
    {"context": "2 + 2 =", "choices": [" 4", " 5"], "answer": 0},
]
RECORDS += [{"text": "A text of more than one prefill chunk, which in these tests is sixty-four tokens long."}]


def lines(results):
    return b"".join(json.dumps(vars(result), ensure_ascii=False).encode() + b"\n" for result in results)


def test_a_calls_settings_give_the_bytes_of_a_config_that_holds_them(backend, configure):
    every = {"max_tokens": 9, "temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.001, "repetition_penalty": 1.2}
    every |= {"presence_penalty": 0.1, "frequency_penalty": 0.2, "logit_bias": {7: 2}, "stop": ["zz"]}
    every |= {
        "stop_token_ids": [tiny.EOS, 9],
        "top_logprobs": 3,
        "reasoning_format": "think",
        "max_reasoning_tokens": 4,
        "tool_format": "hermes",
    }
    assert every.keys() == vars(configure().sampling).keys()
    with de.Engine(configure(backend)) as engine:
        before = engine.generate(PROMPTS)
        for sampling in ({"temperature": 0.8}, every):
            got = engine.generate(PROMPTS, **sampling, seed=7, samples=2)
            stated = [f"sampling.{key}={json.dumps(value).replace(chr(34), '')}" for key, value in sampling.items()]
            run = de.run(configure(backend, *stated, "seed=7", "task.samples=2", tiny.write_records(PROMPTS)))
            assert lines(got) == (run.dir / "results.jsonl").read_bytes()
            assert "".join(engine.stream(PROMPTS[0], **sampling, seed=7)) == got[0].text != got[1].text
        assert engine.generate(PROMPTS) == before


def test_settings_may_be_numpy_values_tuples_and_auto(configure):
    with de.Engine(configure("sampling.stop_token_ids=[]")) as engine:
        plain = engine.generate(PROMPTS, temperature=0.5, seed=3, stop=["a"], stop_token_ids=[tiny.EOS])
        given = {"temperature": np.float32(0.5), "seed": np.int64(3), "stop": ("a",), "stop_token_ids": "auto"}
        assert engine.generate(np.array(PROMPTS), **given) == plain
        assert engine.generate(["Hi"], chat=True)[0].prompt == "<s><|turn|>user: Hi\n<|turn|>assistant:"


def test_a_call_to_a_structured_engine_may_bring_its_own_form(configure):
    with de.Engine(configure("task=structured", "task.regex='[0-9]{3}'")) as engine:
        assert engine.generate(["Hi"], choices=["yes", "no"])[0].output in ("yes", "no")
        assert engine.generate(["Hi"])[0].output.isdecimal()


def test_chat_variables_reach_the_template_and_must_be_read_by_it(configure):
    Path("t.jinja").write_text("{{ messages[0].content }}{{ ' /think' if enable_thinking }}")
    chatting = "task.chat=true", "model.chat_template=t.jinja"
    with de.Engine(configure(*chatting, "task.chat_variables.enable_thinking=true")) as engine:
        assert engine.generate(["Hi"])[0].prompt == "Hi /think"
        assert engine.generate(["Hi"], chat_variables={"enable_thinking": False})[0].prompt == "Hi"
    for name in ("thinking", "messages"):
        with pytest.raises(de.ConfigError, match=f"task.chat_variables.{name}: .* takes: enable_thinking$"):
            de.Engine(configure(*chatting, f"task.chat_variables.{name}=true"))


def test_the_stop_token_and_its_log_probability(backend, configure):
    with de.Engine(configure(backend)) as engine:
        [whole] = engine.generate(["Why?"], stop_token_ids=[])
        at = max(map(whole.token_ids.index, whole.token_ids))
        [stopped] = engine.generate(["Why?"], stop_token_ids=[whole.token_ids[at]])
        [cut] = engine.generate(["Why?"], stop_token_ids=[], stop=[next(filter(None, whole.token_texts))])
    assert (stopped.stop_token_id, stopped.stop_logprob) == (whole.token_ids[at], whole.logprobs[at])
    assert stopped.token_ids == whole.token_ids[:at]
    assert (cut.finish_reason, cut.stop_token_id, cut.stop_logprob, whole.stop_token_id) == ("stop", None, None, None)


@pytest.mark.parametrize("changes", [[], ["speculative=draft"], ["adapters"]], ids=str)
def test_an_engine_scores_as_a_run_does_between_its_generations(backend, changes, checkpoints):
    folder = checkpoints("plain")
    shared = [backend, "kv_cache.dtype=f32", *([using(write_peft("a"))] if changes == ["adapters"] else [])]
    drafting = [*changes, f"speculative.draft.source={checkpoints('yarn')}"] * (changes == ["speculative=draft"])
    run = de.run(tiny.score_config(folder, *shared, tiny.write_records(RECORDS)))
    with de.Engine(tiny.config(folder, *shared, *drafting)) as engine:
        before, stream = engine.generate([RECORDS[2]["text"]]), engine.stream(RECORDS[2]["text"])
        start = next(stream)
        assert lines(engine.score(RECORDS)) == (run.dir / "results.jsonl").read_bytes()
        assert start + "".join(stream) == before[0].text
        assert engine.generate([RECORDS[2]["text"]]) == before


def test_long_texts_are_scored_in_windows(checkpoints, configure):
    config, text = tiny.score_config(checkpoints("plain"), "task.window=40", "task.stride=8"), "abc " * 80
    expected = de.run(dataclasses.replace(config, task=dataclasses.replace(config.task, prompts=(text,)))).results
    with de.Engine(config) as scoring, de.Engine(configure("kv_cache.dtype=f32")) as generating:
        assert scoring.score([text]) == generating.score([text], window=40, stride=8) == expected
        with pytest.raises(de.InputError, match=r"321 tokens, more than kv_cache.max_seq_len=256; give a stride"):
            generating.score([text])
        with pytest.raises(de.InputError, match="to generate, use task=generate"):
            scoring.generate(["Hi"])


def test_token_ids_may_be_any_sequence_of_integers(configure):
    with de.Engine(configure()) as engine:
        ids = engine.tokenize("Héllo", add_special_tokens=True)
        assert ids == [tiny.BOS, *"Héllo".encode()] == [tiny.BOS, *engine.tokenize("Héllo")]
        expected, scored = engine.generate([{"token_ids": ids}]), engine.score([{"token_ids": ids}])
        for given in (tuple(ids), np.array(ids), np.array(ids, np.uint16), [np.int64(token) for token in ids]):
            assert engine.detokenize(given) == "<s>Héllo"
            assert engine.generate([{"token_ids": given}]) == engine.generate([given]) == expected
            assert engine.score([given]) == scored
        assert lines(engine.generate(np.array([ids]))) == lines(expected)


def test_equal_prompts_draw_a_warning_that_points_to_samples(configure, caplog):
    with de.Engine(configure()) as engine, caplog.at_level(logging.WARNING):
        engine.generate(["Hi", "Hi"])
        assert not caplog.text
        first, second = engine.generate(["Hi", "Hi"], temperature=1)
    assert (first.token_ids, "`samples`" in caplog.text) == (second.token_ids, True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda engine: engine.generate("Hi"), "in brackets"),
        (lambda engine: engine.generate(None), "takes a list"),
        (lambda engine: engine.generate([None]), "prompt 0: expected a text or a record"),
        (lambda engine: engine.generate([1, 2]), "prompt 0: expected a text or a record"),
        (lambda engine: engine.generate([b"Hi"]), "token ids"),
        (lambda engine: engine.generate([[1.5]]), "token ids"),
        (lambda engine: engine.generate([{"token_ids": np.ones(2) / 2}]), "token_ids"),
        (lambda engine: engine.generate([{"token_ids": 5}]), "token_ids"),
        (lambda engine: engine.generate([[]]), "token_ids must be"),
        (lambda engine: engine.generate(["Hi"], temprature=1), "did you mean temperature"),
        (lambda engine: engine.generate(["Hi"], temperature="hot", top_k=0), "2 faults"),
        (lambda engine: engine.generate(["Hi"], temperature=float("nan")), "not a finite number"),
        (lambda engine: engine.generate(["Hi"], temperature="auto"), "can be auto only"),
        (lambda engine: engine.generate(["Hi"], stop="\n"), "sampling.stop: must be a list"),
        (lambda engine: engine.generate(["Hi"], seed=object()), "holds texts, numbers"),
        (lambda engine: engine.generate(["Hi"], logit_bias={9999: 1}), "outside the model's vocabulary"),
        (lambda engine: engine.generate(["Hi"], schema={}), "task=structured"),
        (lambda engine: engine.stream("Hi", samples=2), "one sample"),
        (lambda engine: engine.score({"text": "Hi"}), "in brackets"),
        (lambda engine: engine.score([{"context": "Hi"}]), "record 0: a record needs"),
        (lambda engine: engine.score(["Hi"], window=8, stride=8), "stride must be an integer from 1 to 7"),
        (lambda engine: engine.score(["Hi"], window="8"), "window must be"),
        (lambda engine: engine.tokenize(["Hi"]), "one text"),
        (lambda engine: engine.detokenize("Hi"), "token ids"),
        (lambda engine: engine.detokenize([-1]), "token ids"),
        (lambda engine: engine.detokenize([9999]), "outside the model's vocabulary"),
        (lambda engine: engine.load_adapter(None, 1), "expected a path"),
        (lambda engine: engine.unload_adapter(3), "no adapter"),
        (lambda engine: de.Engine({"seed": 1}), "load_config"),
        (lambda engine: de.run(engine.config, engine="model"), "must be an Engine"),
        (lambda engine: de.run(engine.config, on_result=3), "must be a function"),
        (lambda engine: de.load_config(3), "a path, a dict"),
        (lambda engine: de.load_config(None, {"seed": 1}), "list of `key=value`"),
        (lambda engine: de.load_config(None, [1]), "an override is a text"),
        (lambda engine: de.load_config({"seed": {1, 2}}), "holds texts, numbers"),
        (lambda engine: de.sweep(None, "seed=0,1"), "list of texts"),
        (lambda engine: de.load(None), "expected a path"),
        (lambda engine: de.load("absent"), "not a run folder"),
        (lambda engine: de.resume("absent"), "no unfinished run"),
        (lambda engine: de.replay(".", tolerance="1"), "tolerance must be"),
        (lambda engine: de.report(3), "expected a path"),
    ],
)
def test_a_wrong_argument_is_an_input_error(call, words, engine):
    with pytest.raises(de.InputError, match=words):
        call(engine)


@pytest.fixture(scope="module")
def engine(checkpoints):
    with de.Engine(tiny.config(checkpoints("plain"))) as opened:
        yield opened


def test_a_calls_schema_counts_even_if_python_finds_it_equal_to_the_engines(configure):
    Path("s.json").write_text('{"const": "first"}')
    with de.Engine(configure("task=structured", "task.schema=s.json", "sampling.max_tokens=40")) as engine:
        Path("s.json").write_text('{"const": "edited"}')
        assert [each.output for each in engine.generate(["Hi"], samples=2)] == ["first"] * 2
        assert engine.generate(["Hi"], schema="s.json")[0].output == "edited"
    with de.Engine(configure("task=structured", "task.schema={enum:[1,0]}")) as engine:
        assert engine.generate(["Hi"], schema={"enum": [True, False]})[0].text in ("true", "false")


def test_records_may_hold_numpy_values_but_a_table_is_no_list(configure):
    class Table(list):
        columns = ("prompt",)

    with de.Engine(configure()) as engine:
        given = {"context": "2 + 2 =", "choices": np.array([" 4", " 5"]), "answer": np.int64(0)}
        assert engine.score([given]) == engine.score(RECORDS[1:2])
        assert engine.generate([{"token_ids": [1.0, 2.0]}]) == engine.generate([[1, 2]])
        for wrong in (Table(["prompt"]), np.array(3), [frozenset([1, 2])], [bytearray(b"hi")]):
            with pytest.raises(de.InputError):
                engine.generate(wrong)
        with pytest.raises(de.InputError, match="window must be an integer"):
            engine.score(["abcd"], window=np.array(3.5))


def test_an_engine_refuses_a_reference_run_that_it_would_not_compare_with(checkpoints):
    with pytest.raises(de.ConfigError, match=r"task\.reference: compares two runs"):
        de.Engine(tiny.score_config(checkpoints("plain"), "task.reference=elsewhere"))


def test_a_text_with_its_own_start_token_gets_no_second(configure):
    with de.Engine(configure()) as engine:
        plain, started = engine.generate(["Hi", "<s>Hi"])
        assert started.prompt_token_ids == plain.prompt_token_ids == engine.tokenize("<s>Hi", add_special_tokens=True)
        assert engine.tokenize("<s><s>", add_special_tokens=True) == [tiny.BOS] * 2
        records = [{"text": "{}Hi there"}, {"context": "{}Hi", "continuation": " there"}]
        plain, started = (
            engine.score([{key: text.format(start) for key, text in record.items()} for record in records])
            for start in ("", "<s>")
        )
        assert [score.logprobs for score in started] == [score.logprobs for score in plain]


def test_a_key_that_only_a_run_can_honour_is_refused(checkpoints):
    with pytest.raises(de.ConfigError, match=r"task.reference: compares two runs; use run\(\)"):
        de.Engine(tiny.score_config(checkpoints("plain"), "task.reference=earlier"))
