"""A record as a network takes it, and as one expert gets to see it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from doppler_engine.engine.records import SCORE_RECORD, Record, answer_of, continuations_of, located
from doppler_engine.errors import InputError
from doppler_engine.tasks.data.records import RecordSource, prompt_source
from doppler_engine.tasks.network.config import ExpertConfig, NetworkConfig
from doppler_engine.text.chat import Message
from doppler_engine.text.conversation import is_continued
from doppler_engine.text.tokenizer import Tokenizer

BETWEEN_TEXTS = "\n\n"
_MARK = re.compile(r"\{(prompt|input)\}")


@dataclass(frozen=True, eq=False)
class Question:
    origin: str
    id: str | int
    record: Record
    prompt: str  # the record's `prompt`, `context` or last message
    # By tokenizer and context. Each choice is a call of its own, which needs the tokens of all.
    tokenised: dict[tuple[Tokenizer, str], tuple[list[list[int]], int]] = field(default_factory=dict, repr=False)

    @property
    def continuations(self) -> list[str]:
        """The texts to score, with task.mode=score."""
        return continuations_of(self.record)

    def put_to(self, expert: ExpertConfig, given: str, chat: bool) -> Record:
        """The prompt record of a plain generation. `given` is the prompt, or the outputs of a node's parents."""
        values = {"prompt": self.prompt, "input": given}
        # In one pass, so that a mark inside the prompt or an output stays as it is.
        text = _MARK.sub(lambda mark: values[mark[1]], expert.template) if expert.template else given
        kept = {"id": self.id} | {key: self.record[key] for key in ("expected", "metadata") if key in self.record}
        if not chat and "messages" not in self.record:
            return kept | {"prompt": expert.system + BETWEEN_TEXTS + text if expert.system else text}
        own_messages = self.record.get("messages") or [{"role": "user"}]
        at = _prompt_index(own_messages)
        earlier = own_messages[:at]
        messages: list[Message] = [*earlier, {**own_messages[at], "content": text}, *own_messages[at + 1 :]]
        if expert.system:
            own = {"role": "system", "content": expert.system}
            messages = [own, *messages[bool(earlier) and earlier[0]["role"] == "system" :]]
        return kept | {"messages": messages}


class Questions:
    """A network's records. All are checked when it is made, and a file is never held in memory."""

    def __init__(self, task: NetworkConfig) -> None:
        shard = getattr(task, "shard", None)  # a search has none
        self._source = (
            prompt_source(task) if task.mode == "generate" else RecordSource(task.prompts, SCORE_RECORD, shard)
        )
        self.files = self._source.files
        self._mode = task.mode
        embeddings = [each.embedding for each in task.experts] + [each.embedding for each in task.ensembles]
        vectors = (embedding for embedding in embeddings if isinstance(embedding, tuple))
        self._width = len(next(vectors)) if task.router and task.router.vectors == "given" else None
        self.lacking_choices = sum("choices" not in question.record for question in self)

    def __iter__(self) -> Iterator[Question]:
        for origin, number, record in self._source:
            with located(origin):
                prompt = _context(record) if self._mode == "score" else _prompt(record)
                if self._width:
                    _refuse_bad_vector(record.get("metadata"), self._width)
            yield Question(origin, record.get("id", number), record, prompt)


def _prompt(record: Record) -> str:
    if "token_ids" in record:
        raise InputError("a network passes texts from node to node; give `prompt` or `messages`, not `token_ids`")
    if record.get("interventions"):
        raise InputError("interventions cannot follow a network's nodes; for one expert, use task=generate")
    if "adapters" in record:
        raise InputError("in a network, adapters belong to experts; remove `adapters` from the record")
    if record.get("tools") or record.get("tool_choice", "auto") not in ("auto", "none"):
        raise InputError("a network passes texts from node to node, not tool calls; for `tools`, use task=generate")
    messages = record.get("messages", [])
    prompt = messages[_prompt_index(messages)].get("content") if messages else record["prompt"]
    if not isinstance(prompt, str):
        raise InputError("the last message is the network's prompt, so its `content` must be a text")
    return prompt


def _prompt_index(messages: list[Message]) -> int:
    """An answer that has been begun is no prompt. Each expert continues it."""
    return len(messages) - (2 if len(messages) > 1 and is_continued(messages) else 1)


def _context(record: Record) -> str:
    if "context" not in record:
        raise InputError("task.mode=score sends a `context` through the network, and this record has none")
    answer_of(record)
    return str(record["context"])


def _refuse_bad_vector(metadata: Any, width: int) -> None:
    vector = metadata.get("embedding") if isinstance(metadata, dict) else None
    if not isinstance(vector, list) or not all(type(each) in (int, float) and abs(each) < 1e308 for each in vector):
        raise InputError("task.router.vectors=given needs a list of numbers in each record's `metadata.embedding`")
    if len(vector) != width:
        raise InputError(f"`metadata.embedding` has {len(vector)} numbers, but the experts' embeddings have {width}")
