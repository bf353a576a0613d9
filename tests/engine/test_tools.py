"""Tools in prompt records, and the grammar of their calls."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.backends.step import Draws
from doppler_engine.engine.outputs import start_output
from doppler_engine.engine.records import PROMPT_RECORD
from doppler_engine.engine.request import PromptOptions, Request, prepare_prompt
from doppler_engine.text.chat import TAG
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.conversations import CALL, conversation, template
from tests.support.tools import ARGUMENTS, SCHEMA, TEMPLATE, WRITTEN, named, tool

HI = conversation("user:Hi")
STRICT = [tool(strict=True), tool("news")]
HERMES = WRITTEN["hermes"]
SMALL = tool(parameters=SCHEMA | {"properties": {key: {"enum": [1, 2]} for key in ARGUMENTS}}, strict=True)


@pytest.fixture
def calling(configure):
    def calling(name, *changes, source=TEMPLATE):
        Path("t.jinja").write_text(source)
        formats = (
            f"sampling.tool_format={name}",
            f"sampling.reasoning_format={'channels' if name == 'gpt_oss' else 'think'}",
        )
        return configure("model.chat_template=t.jinja", *formats, "sampling.max_tokens=240", *changes)

    return calling


def prepared(model, **record):
    return prepare_prompt(model, PromptOptions(False, None, {}, None), PROMPT_RECORD.checked(record), 0)


def written(model, text, **record):
    """The result if a model may write `text` and stop, or else the part of it that the masks allow."""
    sample = start_output(model, Request(prepared(model, messages=HI, **record), 0, model.sampling))
    for token in [*model.tokenizer.encode(text, add_special_tokens=False), tiny.EOS]:
        if sample.result:
            break
        if (mask := sample.sequence.mask) is not None and not mask[token // 32] >> token % 32 & 1:
            return "".join(sample.pieces)
        none = np.zeros((1, 0))
        sample.accept(Draws(np.array([token]), np.zeros(1), none, none, np.ones(1, bool)), 0)
    return sample.result


def calls_of(result):
    assert result.tool_call_error is None
    return [(call["function"]["name"], call["function"]["arguments"]) for call in result.tool_calls]


def with_tag_tokens(model):
    """As in real vocabularies, where a format's tags are special tokens."""
    definition, first = json.loads(model.tokenizer.definition), tiny.BOS + len(tiny.SPECIAL_TOKENS)
    tags = sorted({*TAG.findall(" ".join([*WRITTEN.values(), "<think></think><|end|><|start|>"]))})
    tags = [tag for tag in tags if "=" not in tag and tag not in ("</parameter>", "</function>")]
    added = definition["added_tokens"]
    added += [added[0] | {"id": first + index, "content": tag} for index, tag in enumerate(tags)]
    spec = replace(model.spec, vocabulary=first + len(tags))
    return replace(model, tokenizer=Tokenizer(json.dumps(definition), "tags"), spec=spec)


@pytest.mark.parametrize("has_tag_tokens", [False, True])
@pytest.mark.parametrize("name", WRITTEN)
def test_the_grammar_allows_a_good_call_and_no_other(name, has_tag_tokens, calling):
    model, good = tiny.resolved(calling(name)), WRITTEN[name]
    model = with_tag_tokens(model) if has_tag_tokens else model
    thought = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant" if name == "gpt_oss" else "<think>Hm</think>\n"
    )
    for choice in ("auto", "required", named("weather")):
        for lead in ("", thought):
            result = written(model, lead + good, tools=STRICT, tool_choice=choice)
            assert (calls_of(result), result.answer) == ([("weather", ARGUMENTS)], "")
            for bad in (good.replace("weather", "wX"), good.replace("days", "dX"), good.replace("\n3", "\nX")):
                if "X" in bad:
                    assert written(model, lead + bad, tools=STRICT, tool_choice=choice) == lead + bad.partition("X")[0]
    assert written(model, "No", tools=STRICT).answer == "No"
    assert written(model, "No", tools=STRICT, tool_choice="required") == ""
    assert written(model, thought, tools=STRICT, tool_choice="required") == thought
    other = good.replace("weather", "news").replace("days", "any")
    assert calls_of(written(model, other, tools=STRICT, tool_choice="required"))[0][0] == "news"
    assert written(model, other, tools=STRICT, tool_choice=named("weather")) == other.partition("news")[0]


def test_a_formats_own_stop_ends_the_output(calling):
    text = WRITTEN["gpt_oss"] + "<|call|>"
    result = written(tiny.resolved(calling("gpt_oss")), text + "More", tools=[tool()])
    assert (result.text, calls_of(result)) == (text, [("weather", ARGUMENTS)])


def test_calls_may_be_limited_to_one(calling):
    model, two = tiny.resolved(calling("hermes")), f"{HERMES}\n{HERMES}"
    both = written(model, two, tools=STRICT)
    assert len({call["id"] for call in both.tool_calls}) == 2
    assert written(model, two, tools=[tool()], parallel_tool_calls=False).text == HERMES


@pytest.mark.parametrize("name", ["hermes", "gpt_oss"])
def test_a_required_call_follows_a_thought_that_is_cut_short_however_it_is_run(name, calling):
    opening = "<|channel|>analysis<|message|>" if name == "gpt_oss" else "<think>"
    changes = "sampling.max_reasoning_tokens=3", "sampling.temperature=1", "sampling.logit_bias={97:100}"
    record = {"messages": HI, "tools": [SMALL], "tool_choice": named("weather")}
    [plain], [drafted] = (
        tiny.generate(calling(name, *changes, how, source=TEMPLATE + opening), [record])
        for how in ("speculative=none", "speculative=ngram")
    )
    assert plain == drafted
    assert (plain.reasoning, plain.answer, plain.finish_reason) == ("aaa", "", "stop")
    assert calls_of(plain)[0][1].keys() == ARGUMENTS.keys()


def test_a_run_grades_calls_and_replays(calling):
    empty = tool("now", {"properties": {}, "additionalProperties": False}, strict=True)
    asked = {"messages": HI, "tools": [empty], "tool_choice": named("now")}
    records = [asked | {"expected": expected} for expected in ([{"name": "now", "arguments": {}}], [])]
    run = de.run(calling("granite", "task.match=tool_calls", tiny.write_records(records)))
    assert [result.correct for result in run.results] == [True, False]
    assert de.replay(run.dir).holds


def test_a_call_that_is_cut_off_is_marked_text(calling):
    record = {"messages": HI, "tools": STRICT, "tool_choice": "required"}
    [result] = tiny.generate(calling("mistral", "sampling.max_tokens=14", "sampling.logit_bias={91:100}"), [record])
    assert (result.tool_calls, result.finish_reason, result.answer) == ([], "length", result.text)
    assert "does not begin" in result.tool_call_error


def test_earlier_calls_go_into_the_text_where_the_template_has_no_place(calling):
    model = tiny.resolved(calling("granite", source="{{ tools[0].function.name if tools }}" + template()))
    prompt = prepared(model, messages=[*HI, CALL], tools=[tool()])
    assert prompt.text == 'weatheruser:Hi</s>assistant:<|tool_call|>[{"name": "f", "arguments": {}}]</s>assistant:'
    unoffered = prepared(model, messages=HI, tools=[tool()], tool_choice="none")
    assert (unoffered.text, unoffered.tools) == ("user:Hi</s>assistant:", None)


@pytest.mark.parametrize(
    ("name", "record", "words"),
    [
        ("null", {}, "need a sampling.tool_format"),
        ("hermes", {"messages": None, "prompt": "Hi"}, "go through the chat template"),
        ("hermes", {"tools": [tool(), tool()]}, "two of the `tools`"),
        ("hermes", {"tools": [], "tool_choice": "required"}, "there are no `tools`"),
        ("hermes", {"tool_choice": named("wether")}, "did you mean"),
        ("hermes", {"tools": [tool(parameters={"not": {}}, strict=True)]}, "strict tool 'weather': #/not"),
        ("qwen_xml", {"tools": [tool(parameters={"minProperties": 1}, strict=True)]}, "written as XML"),
    ],
)
def test_tools_that_cannot_work_are_refused(name, record, words, calling):
    with pytest.raises(de.InputError, match=words):
        prepared(tiny.resolved(calling(name)), **{"messages": HI, "tools": [tool()]} | record)


def test_tools_are_never_passed_over(calling):
    record = {"messages": HI, "tools": [tool()]}
    for config, words in (
        (calling("gpt_oss", "sampling.reasoning_format=null"), "needs sampling.reasoning_format=channels"),
        (calling("hermes", "task=structured", "task.regex=a"), "cannot go with a structured output"),
        (calling("hermes", source=template()), r"drops tools\[0\]"),
    ):
        with pytest.raises(de.InputError, match=words):
            tiny.generate(config, [record])
