"""Prompts and training targets against those of Transformers."""

import pytest

from tests.oracle import record
from tests.support import tiny
from tests.support.conversations import conversation, template

pytestmark = pytest.mark.oracle
MARKING = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{{ '<|turn|>assistant:' * add_generation_prompt }}"
)
TURNS = conversation("system:Be <b>brief</b>.", "user: 東京?", "assistant: A city. ", "user:And?", "assistant:It is ")


@pytest.fixture
def both(tmp_path):
    def both(source):
        tiny.write_small_files(tmp_path / "model", tiny.SETTINGS)
        (tmp_path / "model" / "chat_template.jinja").write_text(source)
        model = tiny.resolved(tiny.config(tmp_path / "model"))
        return model.chat_encoder(None, {}, ""), record.load_tokenizer(tmp_path / "model")

    return both


@pytest.mark.parametrize("source", [tiny.CHAT_TEMPLATE, MARKING, template("m.content | e")])
def test_prompts_are_those_of_the_pipeline(source, both):
    ours, theirs = both(source)
    for count in range(2, len(TURNS) + 1):
        is_begun = TURNS[count - 1]["role"] == "assistant"
        chat = theirs.apply_chat_template(
            TURNS[:count], add_generation_prompt=not is_begun, continue_final_message=is_begun
        )
        assert ours.encode(ours.prompt(TURNS[:count])) == chat["input_ids"]


def test_targets_are_those_that_the_template_marks(both):
    ours, theirs = both(MARKING)
    chat = theirs.apply_chat_template(TURNS, return_assistant_tokens_mask=True)
    [(tokens, answers)] = ours.examples(TURNS, [tiny.EOS])
    assert tokens == chat["input_ids"]
    counted = sorted(at for answer in answers for at in range(len(tokens))[answer])
    assert counted == [at for at, counts in enumerate(chat["assistant_masks"]) if counts]
