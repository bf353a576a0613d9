"""What becomes of a conversation under templates that drop, cut or move its texts."""

import json

import pytest

import doppler_engine as de
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.conversation import ChatEncoder
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.conversations import CALL, conversation, template

TOKENIZER = Tokenizer(json.dumps(tiny.byte_tokenizer()), "tiny")
KNOWN_ROLES = template(only="m.role in ['system', 'user', 'assistant']")
CUTS_THOUGHTS = "m.content.split('</think>')[-1]"
SYSTEM_LAST = template(
    "(messages[0].content ~ '+' if loop.last and m.role == 'user') ~ m.content", "m.role != 'system'"
)


def encoder(source):
    return ChatEncoder(ChatTemplate(source, {}), TOKENIZER, None, {})


def examples(source, messages):
    """Each with what counts in brackets."""
    shown = []
    for tokens, answers in encoder(source).examples(messages, [tiny.EOS]):
        for answer in answers:
            tokens[answer] = [*b"[", *tokens[answer], *b"]"]
        shown.append(TOKENIZER.decode(tokens))
    return shown


@pytest.mark.parametrize(
    ("source", "messages", "words"),
    [
        (KNOWN_ROLES, conversation("human:Name a fruit."), r"`content` of messages\[0\], whose role is 'human'"),
        (KNOWN_ROLES, conversation("user:Hi", "human:Hi"), r"messages\[1\]"),
        (KNOWN_ROLES, conversation("human:<b>", "user:Hi"), r"messages\[0\]"),
        (KNOWN_ROLES + "{# developer #}", conversation("developer:a", "user:a"), "give it the role 'system'"),
        (template(only="m.role != 'system' or m == messages[0]"), conversation("user:a", "system:b"), r"messages\[1\]"),
        (template(only="m.role != 'assistant'"), conversation("user:a", "assistant:b", "user:c"), r"messages\[1\]"),
        (template(only="m.role != 'assistant'"), conversation("user:a", "assistant:"), r"messages\[1\]"),
        (template(CUTS_THOUGHTS), conversation("user:What is </think> for?"), "all or part of the `content`"),
        (template("m.content[:40]"), conversation("user:" + "a" * 41), "all or part of the `content`"),
        (template(), [*conversation("user:a"), CALL, *conversation("tool:b")], r"`tool_calls` of messages\[1\]"),
        ("{{ raise_exception('no') if messages[0].content != 'x' }}", conversation("user:x"), r"messages\[0\]"),
    ],
)
def test_dropped_text_is_refused_by_its_place(source, messages, words):
    with pytest.raises(de.InputError, match=words):
        encoder(source).prompt(messages)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m.content | trim", '"é" <b> [1]'),
        ("m.content | trim | e", "&#34;é&#34; &lt;b&gt; [1]"),
        ("m.content | tojson(ensure_ascii=true)", r'" \"\u00e9\" <b> [1]\n"'),
        ("m.content | upper | replace(' ', '') | trim", '"É"<B>[1]'),
        ("m.content | trim if m.content.startswith(' \"é') else raise_exception('no')", '"é" <b> [1]'),
    ],
)
def test_a_text_may_be_trimmed_or_escaped(body, expected):
    prompt = encoder(template(body)).prompt(conversation('user: "é" <b> [1]\n'))
    assert prompt == f"user:{expected}</s>assistant:"


def test_reasoning_may_be_removed_from_earlier_answers(caplog):
    messages = conversation("user:a", "assistant:<think>b</think>c", "user:d")
    messages[1]["reasoning_content"] = "e"
    assert encoder(template(CUTS_THOUGHTS)).prompt(messages) == "user:a</s>assistant:c</s>user:d</s>assistant:"
    assert not caplog.text


def test_lesser_losses_get_one_warning(caplog):
    chat = encoder(template("m.tool_calls[0].function.name if m.tool_calls else m.content ~ m.mood"))
    asked = {"role": "user", "content": "a", "mood": "!", "train": False, "name": "Ann"}
    for _ in range(2):
        assert chat.prompt([asked, CALL | {"content": "Let me see."}]) == "user:a!</s>assistant:f</s>assistant:"
    assert caplog.messages == [
        "the chat template drops the `content` beside the tool calls of messages[1]",
        "`train` in messages[0] has no effect under this chat template",
    ]


@pytest.mark.parametrize(
    ("source", "begun", "expected"),
    [
        (template(), "My pick is ", "My pick is "),
        (template(), "", ""),
        (template("m.content | trim"), "My pick is ", "My pick is"),
        (template(CUTS_THOUGHTS, opening="<think>\n"), "<think>\nHm</think>So", "<think>\nHm</think>So"),
        (template("'<think></think>' * (m.role == 'assistant') ~ m.content"), "<think>Hm", "<think>Hm"),
    ],
)
def test_a_last_answer_is_continued(source, begun, expected):
    assert encoder(source).prompt(conversation("user:a", f"assistant:{begun}")) == f"user:a</s>assistant:{expected}"


@pytest.mark.parametrize(
    ("opening", "answer", "expected"),
    [
        ("", "<think>b</think>c", "[<think>b</think>c</s>]"),
        ("<think>\n", "<think>\nb</think>c", "<think>\n[b</think>c</s>]"),
        ("<think>\n", "b</think>c", "<think>\n[b</think>c</s>]"),
        ("<think>\n", "c", "[c</s>]"),
    ],
)
def test_reasoning_stays_in_a_target(opening, answer, expected):
    messages = conversation("user:a", f"assistant:{answer}")
    assert examples(template(CUTS_THOUGHTS, opening=opening), messages) == [f"user:a</s>assistant:{expected}"]


def test_each_thought_is_trained_after_a_history_without_thoughts():
    messages = conversation("user:a", "assistant:<think>b</think>c", "user:d", "assistant:<think>e</think>f")
    assert examples(template(CUTS_THOUGHTS), messages) == [
        "user:a</s>assistant:[<think>b</think>c</s>]",
        "user:a</s>assistant:c</s>user:d</s>assistant:[<think>e</think>f</s>]",
    ]


def test_a_target_that_cannot_be_whole_is_refused():
    thinking = [*conversation("user:a"), {"role": "assistant", "content": "c", "thinking": "b"}]
    assert examples(template("m.reasoning_content ~ m.content"), thinking) == ["user:a</s>assistant:[bc</s>]"]
    for source, messages, words in [
        (template(), thinking, r"`reasoning_content` of messages\[1\]"),
        (KNOWN_ROLES, conversation("human:a", "assistant:b"), r"messages\[0\]"),
        (template(CUTS_THOUGHTS, opening="</think>"), conversation("user:a", "assistant:<think>b</think>c"), "closed"),
    ]:
        with pytest.raises(de.InputError, match=words):
            examples(source, messages)


@pytest.mark.parametrize(
    ("source", "first", "second"),
    [
        (SYSTEM_LAST, "user:S+a</s>", "user:a</s>assistant:b</s>user:S+c</s>"),
        (
            template("m.content ~ ' /go' * (loop.last and m.role == 'user')"),
            "system:S</s>user:a /go</s>",
            "system:S</s>user:a</s>assistant:b</s>user:c /go</s>",
        ),
    ],
)
def test_an_answer_follows_the_prompt_that_generation_renders(source, first, second):
    messages = conversation("system:S", "user:a", "assistant:b", "user:c", "assistant:d")
    assert examples(source, messages) == [f"{first}assistant:[b</s>]", f"{second}assistant:[d</s>]"]
    assert encoder(source).prompt(messages[:4]) == f"{second}assistant:"


def test_a_continued_answer_keeps_the_system_text():
    assert encoder(SYSTEM_LAST).prompt(conversation("system:S", "user:a", "assistant:b")) == "user:S+a</s>assistant:b"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(end="<|turn|>\n"), tiny.TURN),
        (template(end="<|turn|>") + "</s>", tiny.TURN),
        (template(end="<|turn|></s>"), None),
        (template(end="</no_token>"), None),
        (template("m.thinking ~ '<|turn|>' ~ m.content", end="<|turn|>"), None),
        (tiny.CHAT_TEMPLATE, None),
        ("{% if %}", None),
    ],
)
def test_the_end_of_a_turn(source, expected):
    assert encoder(source).end_of_turn([tiny.EOS]) == expected


@pytest.mark.parametrize(
    ("answer", "expected", "lack"),
    [
        ("(assistant:THOUGHT{{ m.content }}</s>.)", "[assistant:Hm東</s>.]", None),
        ("assistant:THOUGHT({{ m.content }}</s>).", "assistant:Hm[東</s>]", "some of the `reasoning_content`"),
        ("assistant:(THOUGHT{{ m.content }})</s>.", "assistant:[Hm東]", "the end token"),
    ],
)
def test_a_template_may_mark_its_targets(answer, expected, lack, caplog):
    tags = {"(": "{% generation %}", ")": "{% endgeneration %}"}
    answer = answer.translate(str.maketrans(tags)).replace("THOUGHT", "{{ m.reasoning_content }}")
    source = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}" + answer + "{% endif %}"
    source += "{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    messages = [*conversation("user:Q"), {"role": "assistant", "content": "東", "reasoning_content": "Hm"}]
    assert examples(source, messages) == [f"Q{expected}"]
    warning = f"the chat template's `generation` tags leave {lack} of messages[1] out of the loss"
    assert caplog.messages == [warning] * bool(lack)
