"""From a prompt record to the tokens that the model sees."""

from dataclasses import dataclass
from typing import Any

from doppler_engine.config.sections import CompletionConfig
from doppler_engine.engine.records import Record
from doppler_engine.errors import InputError
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.loading.resolve import Setup
from doppler_engine.text.chat import Message
from doppler_engine.text.patterns import Expected


class PromptTooLongError(InputError):
    pass


@dataclass(frozen=True)
class Prompt:
    id: str | int
    text: str
    token_ids: list[int]
    stream: int
    expected: Expected | None
    metadata: Any
    adaptation: Adaptation | None


def prepare_prompt(setup: Setup, task: CompletionConfig, record: Record, index: int) -> Prompt:
    """For a checked record. `index` is its id if it has none."""
    text, token_ids = _rendered(setup, task, record)
    if not token_ids:
        raise InputError("the prompt has no tokens")
    setup.refuse_foreign(token_ids)
    room = 0 if setup.sampling.max_tokens == 0 else 1  # a request may ask only for its prompt's echo
    if len(token_ids) + room > (context := setup.config.kv_cache.max_seq_len):
        raise PromptTooLongError(
            f"the prompt has {len(token_ids)} tokens, which leaves no room in kv_cache.max_seq_len={context}"
        )
    stream = int(record.get("stream", 0))
    expected, adaptation = expected_of(task, record), setup.adapters.choose(record.get("adapters"))
    return Prompt(record.get("id", index), text, token_ids, stream, expected, record.get("metadata"), adaptation)


def expected_of(task: CompletionConfig, record: Record) -> Expected | None:
    answers = record.get("expected")
    if task.match is None:
        if answers is not None:
            raise InputError("the record has `expected`; set task.match to exact, contains or regex")
        return None
    if answers is None:
        raise InputError(f"task.match={task.match} needs `expected` in every record")
    return Expected([answers] if isinstance(answers, str) else list(answers), task.match)


def _rendered(setup: Setup, task: CompletionConfig, record: Record) -> tuple[str, list[int]]:
    if "token_ids" in record:
        token_ids = [int(token) for token in record["token_ids"]]
        return setup.tokenizer.decode(token_ids), token_ids
    if "prompt" in record and not task.chat:
        return record["prompt"], setup.tokenizer.encode(record["prompt"], add_special_tokens=True)
    template = setup.template("give `prompt` with task.chat=false" if "messages" in record else "set task.chat=false")
    messages: list[Message] = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    text = template.render(messages, task.chat_date)
    # The template writes the start token itself, if the model has one.
    return text, setup.tokenizer.encode(text, add_special_tokens=False)
