"""The chat templates that llama.cpp and TRL ship, against Transformers. `-s` prints the counts."""

import json
import re
from collections import Counter
from datetime import date

import pytest

from doppler_engine.errors import InputError
from doppler_engine.text.chat import ChatTemplate, normalised
from doppler_engine.text.conversation import ChatEncoder, is_continued
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.conversations import conversation, real_templates
from tests.support.tools import tool

pytestmark = pytest.mark.llama_cpp
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTION = conversation("user:Ask1")
THOUGHT = "<think>\nWhy1\n</think>\n\nSay1"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "Run1", "arguments": {"city": "Arg1"}}}
CALLED = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
RESULT = {"role": "tool", "content": "Got1", "tool_call_id": CALL["id"], "name": "Run1"}
PROMPTS = [
    QUESTION,
    conversation("system:Sys1", "user:Ask1", "assistant:Say1", "user:Ask2"),
    conversation('user:  \n"Ask1" <b>é&</b> [1] \\ x\n\n', "assistant: Say1\n", "user:<i>"),
    conversation("user:Ask1", "assistant:<think>\nHm\n</think>\n\nSay1", "user:Ask2 /no_think"),
    conversation("human:Ask1"),
    conversation("developer:Sys1", "user:Ask1"),
    conversation("user:Ask1", "assistant:Say1", "system:Sys1", "user:Ask2"),
    [*CALLED, RESULT],
    conversation("system:Sys1", "user:Ask1", "assistant:Say1 is"),
    conversation("user:Ask1", "assistant:<think>\nWhy1"),
    conversation("user:Ask1", f"assistant:{THOUGHT}"),
]
ANSWERED = [
    conversation("user:Ask1", "assistant:Say1 東"),
    conversation("system:Sys1", "user:Ask1", "assistant:Say1", "user:Ask2", "assistant:Say2"),
    conversation("user:Ask1", f"assistant:{THOUGHT}"),
    [*QUESTION, {"role": "assistant", "content": "Say1", "reasoning_content": "Why1"}],
    [*CALLED, RESULT, *conversation("assistant:Say1")],
]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    from transformers import PreTrainedTokenizerFast

    (file := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json").write_text(json.dumps(tiny.byte_tokenizer()))
    return Tokenizer(file.read_text(), "tiny"), PreTrainedTokenizerFast(tokenizer_file=str(file), **SPECIAL_TOKENS)


def words(value):
    return set(re.findall("(?:Ask|Say|Sys|Why|Got|Run|Arg)[0-9]", str(value)))


def tools_for(messages):
    return [tool("Run1")] if "Run1" in words(messages) else []


def cases(tokenizer, conversations, only=""):
    """Transformers prints the date of the machine's clock."""
    for name, source in real_templates().items():
        if only in source:
            chat = ChatEncoder(ChatTemplate(source, SPECIAL_TOKENS), tokenizer, date.today().isoformat(), {})
            for messages in conversations:
                chat.template.warned.clear()
                yield name, chat, messages


def rendered(theirs, chat, messages, tools, **options):
    try:
        messages = list(map(normalised, messages))
        return theirs.apply_chat_template(messages, tools or None, chat_template=chat.template.source, **options)
    except Exception:  # a template can fail in any way
        return None


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except InputError as error:
        return error


def test_no_prompt_is_changed_in_silence(tokenizers):
    (ours, theirs), counts = tokenizers, Counter()
    for name, chat, messages in cases(ours, PROMPTS):
        is_open, tools = is_continued(messages), tools_for(messages)
        ending = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        expected = rendered(theirs, chat, messages, tools, tokenize=False, **ending)
        if isinstance(prompt := attempt(chat.prompt, messages, tools), InputError):
            is_whole = expected and words(expected) == words(messages) and (not tools or "Tells." in expected)
            assert not is_whole or "already closed" in str(prompt), (name, messages)
            counts["refused"] += 1
        else:
            assert words(prompt) == words(messages), (name, messages)
            assert expected in (prompt, None) or chat.template.warned, (name, messages)
            counts[{prompt: "equal", None: "Transformers fails"}.get(expected, "changed, with a warning")] += 1
    print(len(real_templates()), "templates:", dict(counts))
    assert counts["equal"] > counts.total() / 2


def counted(examples):
    return [
        (tokens, sorted({at for each in targets for at in range(each.start, each.stop)}))
        for tokens, targets in examples
    ]


def test_targets_are_those_that_the_template_marks(tokenizers):
    (ours, theirs), counts = tokenizers, Counter()
    for name, chat, messages in cases(ours, ANSWERED, "endgeneration"):
        tools = tools_for(messages)
        expected = rendered(theirs, chat, messages, tools, return_assistant_tokens_mask=True, return_dict=True)
        if isinstance(examples := attempt(chat.examples, messages, [tiny.EOS], tools), InputError):
            is_whole = expected and words(ours.decode(expected["input_ids"])) == words(messages)
            assert not is_whole or re.search("already closed|drops tools", str(examples)), (name, messages)
            counts["refused"] += 1
            continue
        if chat.template.warned & {"as written", "rewritten"}:
            counts["changed, with a warning"] += 1
            continue
        *earlier, (tokens, places) = counted(examples)
        marked = [at for at, mark in enumerate(expected["assistant_masks"]) if mark]
        assert tokens == expected["input_ids"][: len(tokens)], (name, messages)
        assert places == (marked[-len(places) :] if earlier else marked), (name, messages)
        counts["equal, in an example for each answer" if earlier else "equal"] += 1
    print(dict(counts))
    assert counts["equal"] > counts.total() / 2
