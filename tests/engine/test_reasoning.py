"""Reasoning in results, and its limit."""

from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import tiny
from tests.support.conversations import template, thinking

CLOSING = "\n</think>\n\n"


def test_a_thought_is_closed_at_its_limit(configure, backend):
    config = configure(backend, *thinking(), "task.chat=true", "sampling.max_tokens=16", "task.match=exact")
    record = {"prompt": "Hi", "expected": "aa"}
    with de.Engine(config) as engine:
        assert engine.config.sampling.reasoning_format == "think"
        [closed], [at_once] = engine.generate([record]), engine.generate([record], max_reasoning_tokens=0)
        [endless] = engine.generate([record], max_reasoning_tokens=None)
        [whole] = engine.generate([record], max_reasoning_tokens=None, reasoning_format=None)
    assert (closed.text, closed.reasoning, closed.answer, closed.correct) == (f"aaa{CLOSING}aa", "aaa", "aa", True)
    assert (at_once.reasoning, at_once.answer) == ("", "a" * 5)
    assert (endless.reasoning, endless.answer) == ("a" * 16, "")
    assert closed.reasoning_finish_reason == endless.reasoning_finish_reason == "length"
    assert (whole.reasoning, whole.answer, whole.reasoning_finish_reason) == (None, "a" * 16, None)


def test_a_limit_gives_the_same_bits_however_it_is_run(configure):
    def results(limit, *changes):
        random = "sampling.logit_bias={97:6}", "sampling.temperature=1", "sampling.stop_token_ids=[]"
        template, _, limited = thinking(limit)
        config = configure(template, limited, *random, "task.chat=true", "sampling.max_tokens=30", *changes)
        return tiny.generate(config, ["Hi", "aaaa aaaa"])

    limited = results(8)
    assert all(CLOSING in result.text for result in limited)
    assert limited == results(8, "speculative=ngram") == results(8, "scheduler.run_ahead=1", "scheduler.max_batch=1")
    assert results(99) == results("null")


@pytest.mark.parametrize(
    ("changes", "words"),
    [(["sampling.reasoning_format=null"], "needs a"), (["task=structured", "task.regex=a"], "is for free text")],
)
def test_a_limit_that_could_not_act_is_refused(changes, words, configure):
    with pytest.raises(de.ConfigError, match=f"sampling.max_reasoning_tokens: {words}"):
        de.Engine(configure(*thinking(), *changes))


def test_a_sweep_over_thinking_runs_and_replays(configure, experiment):
    Path("t.jinja").write_text(template() + "{{ '<think>' if enable_thinking }}")
    chat = "model.chat_template=t.jinja", "task.chat=true", "task.prompts=[Hi]", "sampling.logit_bias={97:100}"
    de.sweep(experiment, [*chat, "task.chat_variables.enable_thinking=true,false", "output.dir=s"])
    assert [(row["reasoning"], row["answer"]) for row in de.load("s").rows()] == [("a" * 12, ""), (None, "a" * 12)]
    assert de.replay("s").holds


def test_variables_that_no_prompt_would_see_are_refused(configure):
    Path("t.jinja").write_text(template() + "{{ '<think>' if enable_thinking }}")
    with pytest.raises(de.ConfigError, match="no prompt goes through the chat template"):
        de.run(configure("model.chat_template=t.jinja", "task.chat_variables.enable_thinking=true"))
