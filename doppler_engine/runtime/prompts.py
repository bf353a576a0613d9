"""From a prompt record to the tokens that the model sees."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from doppler_engine.config.schema import find_faults
from doppler_engine.errors import InputError
from doppler_engine.runtime.setup import Setup
from doppler_engine.text.chat import Message

Record = Mapping[str, Any]
_CONTENT_KEYS = ("prompt", "messages", "token_ids")


@dataclass(frozen=True)
class Prompt:
    id: str | int
    text: str
    token_ids: list[int]
    stream: int
    metadata: Any


def prepare_prompt(setup: Setup, record: str | Record, index: int, origin: str) -> Prompt:
    """`index` is the id of a record without one, and `origin` says in an error where the record stands."""
    fields = checked_record(record, origin)
    try:
        text, token_ids = _rendered(setup, fields)
        _check_tokens(setup, token_ids)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return Prompt(fields.get("id", index), text, token_ids, int(fields.get("stream", 0)), fields.get("metadata"))


def checked_record(record: Any, origin: str) -> Record:
    fields = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(fields, Mapping):
        raise InputError(f"{origin}: expected a text or a record, not {type(record).__name__}")
    if faults := find_faults(dict(fields), "prompt.json"):
        raise InputError(f"{origin}: " + "; ".join(f"{key} {problem}" for key, problem in faults))
    if sum(key in fields for key in _CONTENT_KEYS) != 1:
        raise InputError(f"{origin}: a record needs exactly one of {', '.join(_CONTENT_KEYS)}")
    return fields


def _rendered(setup: Setup, record: Record) -> tuple[str, list[int]]:
    if "token_ids" in record:
        token_ids = [int(token) for token in record["token_ids"]]
        return setup.tokenizer.decode(token_ids), token_ids
    task = setup.config.task
    if task.name != "generate":
        raise InputError(f"text needs task=generate, which says how to render it; this config has task={task.name}")
    if "prompt" in record and not task.chat:
        return record["prompt"], setup.tokenizer.encode(record["prompt"], add_special_tokens=True)
    if setup.chat_template is None:
        cure = "give `prompt` with task.chat=false" if "messages" in record else "set task.chat=false"
        raise InputError(f"{setup.checkpoint.source} has no chat template; {cure}, or name one in model.chat_template")
    messages: list[Message] = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    text = setup.chat_template.render(messages, task.chat_date)
    # The template writes the start token itself, if the model has one.
    return text, setup.tokenizer.encode(text, add_special_tokens=False)


def _check_tokens(setup: Setup, token_ids: list[int]) -> None:
    if not token_ids:
        raise InputError("the prompt has no tokens")
    if max(token_ids) >= setup.spec.vocabulary:
        raise InputError(f"token {max(token_ids)} is outside the model's vocabulary of {setup.spec.vocabulary}")
    if len(token_ids) >= (context := setup.config.kv_cache.max_seq_len):
        raise InputError(
            f"the prompt has {len(token_ids)} tokens, which leaves no room in kv_cache.max_seq_len={context}"
        )
