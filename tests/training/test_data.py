"""Which tokens of a record count, and which examples a step gets."""

from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import runs, training

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}:BODY</s>\n{% endfor %}"
    "{{ '<|turn|>assistant:' * add_generation_prompt }}"
)
CONVERSATION = [
    {"role": role, "content": content}
    for role, content in zip(["system", *["user", "assistant"] * 2, "user"], "SABCDE", strict=True)
]


def weighted(number, weight, count=None):
    return {
        "messages": [
            each | {"weight": weight} if at == number else each for at, each in enumerate(CONVERSATION[:count])
        ]
    }


@pytest.fixture
def task_of(checkpoints):
    def task_of(records, *changes, body="{{ m.content }}"):
        training.write_data(records)
        Path("template.jinja").write_text(TURNS.replace("BODY", body))
        config = training.config(checkpoints("plain"), "model.chat_template=template.jinja", *changes)
        return runs.checked(config)

    return task_of


def shown(example):
    """With what counts in brackets."""
    texts = (["<s>", "</s>", "|"][token - 256] if token > 255 else chr(token) for token in example.token_ids)
    marked = (f"[{text}]" if counts else text for text, counts in zip(texts, example.counts, strict=True))
    return "".join(marked).replace("][", "")


@pytest.mark.parametrize(
    ("record", "changes", "expected"),
    [
        ({"text": "ab"}, [], "<s>[ab</s>]"),
        ({"text": "ab</s>"}, [], "<s>[ab</s>]"),
        ({"text": "ab", "tools": "f"}, [], "<s>[ab</s>]"),
        ({"text": "<s>ab"}, [], "<s>[ab</s>]"),
        ({"prompt": "<s>a", "completion": " b"}, [], "<s>a[ b</s>]"),
        ({"prompt": "a", "completion": " b"}, [], "<s>a[ b</s>]"),
        ({"prompt": "a", "completion": "b"}, ["task.chat=true"], "|user:a</s>\n|assistant:[b</s>]"),
        ({"text": "abcdef"}, ["task.max_seq_len=4", "task.truncate=true"], "<s>[abc]"),
        (
            {"messages": CONVERSATION},
            [],
            "|system:S</s>\n|user:A</s>\n|assistant:[B</s>]\n|user:C</s>\n|assistant:[D</s>]",
        ),
        (weighted(2, 0), [], "|system:S</s>\n|user:A</s>\n|assistant:B</s>\n|user:C</s>\n|assistant:[D</s>]"),
        (weighted(4, 0.0), [], "|system:S</s>\n|user:A</s>\n|assistant:[B</s>]"),
    ],
)
def test_what_counts(record, changes, expected, task_of):
    assert [shown(example) for example in task_of([record], *changes).schedule.examples(1)] == [expected]


def test_an_answer_that_the_template_rewrites_later_is_an_example_of_its_own(task_of):
    body = "{{ 'thinks ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    task = task_of([{"messages": CONVERSATION[1:]}], "task.shuffle=false", body=body)
    assert [shown(example) for example in task.schedule.examples(1)] == [
        "|user:A</s>\n|assistant:[thinks B</s>]",
        "|user:A</s>\n|assistant:B</s>\n|user:C</s>\n|assistant:[thinks D</s>]",
    ]


@pytest.mark.parametrize(
    ("record", "changes", "message"),
    [
        ({"prompt": "a"}, [], "line 2: a record needs exactly one of"),
        ({"messages": CONVERSATION, "system": "b"}, [], "line 2: system"),
        ({"messages": CONVERSATION[:2]}, [], "line 2: `messages` needs an assistant's message"),
        (weighted(2, 0, 3), [], "line 2: `messages` needs an assistant's message without `weight` 0"),
        (weighted(2, 0.5), [], "line 2: messages.2.weight"),
        (weighted(1, 1), [], r"line 2: messages\[1\] has `weight` 1, but only an assistant's"),
        ({"messages": CONVERSATION, "tools": [{"name": "f"}]}, [], r"line 2: the chat template drops tools\[0\]"),
        ({"messages": CONVERSATION, "tools": "f"}, [], "line 2: `tools` is a text, but not valid JSON"),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}, [], "line 2: `tools` go through the chat"),
        ({"conversations": [{"from": "function_call", "value": "f()"}]}, [], "line 2: conversations.0.value must be a"),
        ({"text": "a" * 200}, [], "line 2: it has 202 tokens, more than task.max_seq_len=128"),
        ({"text": "a"}, ["task.validation=0.9"], "leaves none to train on"),
        ({"text": "a"}, ["task.validation=gone.jsonl"], "task.validation: .*gone.jsonl is not an existing"),
    ],
)
def test_bad_data_is_refused_before_any_weights_load(record, changes, message, task_of):
    with pytest.raises(de.DopplerError, match=message):
        task_of([{"text": "fine"}, record], *changes)


def test_a_record_that_truncation_empties_is_reported(task_of, caplog):
    task = task_of([{"text": "a"}, {"prompt": "a" * 200, "completion": "b"}], "task.truncate=true")
    assert len(task.schedule.examples(1)) == 1
    assert "left out 1 record(s) whole" in caplog.text


def test_each_epoch_has_every_training_example_once_in_an_order_of_its_own(task_of):
    records = [{"text": letter} for letter in "abcdefghij"]
    schedule = task_of(records, "task.epochs=2", "task.validation=0.2").schedule
    first, second = (
        [shown(each) for step in steps for each in schedule.examples(step)] for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert schedule.steps == 6
    assert len(set(first)) == len(first) == 8
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize(
    ("decay", "rates"), [("none", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_the_rate_warms_up_and_decays(decay, rates, task_of):
    optimizer = [f"task.optimizer.{each}" for each in ("learning_rate=1.0", "warmup_steps=2", f"decay={decay}")]
    schedule = task_of([{"text": "a"}], "task.epochs=9", "task.max_steps=5", *optimizer).schedule
    assert [schedule.learning_rate(step + 1) for step in range(schedule.steps)] == pytest.approx([0.5, 1, *rates])


CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]}
CALLING = (
    "{{ tools | map(attribute='function.name') | join if loop.first }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.a }}){% endfor %}"
)
SHAREGPT = [
    ("human", "A"),
    ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
    ("observation", "2"),
    ("gpt", "B"),
]


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [CONVERSATION[1], CALL, {"role": "tool", "content": "2"}, CONVERSATION[2]],
            "tools": [{"type": "function", "function": {"name": "f", "description": None}}],
        },
        {"conversations": [{"from": who, "value": text} for who, text in SHAREGPT], "tools": '[{"name": "f"}]'},
    ],
)
def test_calls_count_and_tools_and_their_results_do_not(record, task_of):
    [example] = task_of([record], body=CALLING).schedule.examples(1)
    assert shown(example) == "|user:fA</s>\n|assistant:[f(1)</s>]\n|tool:2</s>\n|assistant:[B</s>]"
