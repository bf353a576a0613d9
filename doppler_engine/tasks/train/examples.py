"""From training records to tokens, with those marked that count towards the loss."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.backends.training import Batch
from doppler_engine.engine.records import TRAINING_RECORD, Record, located
from doppler_engine.errors import InputError
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.tasks.data.records import checked_records
from doppler_engine.tasks.train.config import TrainConfig
from doppler_engine.text.chat import Message
from doppler_engine.text.conversation import Marked
from doppler_engine.text.tokenizer import shared_length
from doppler_engine.text.tool_calls import tool_formats

log = logging.getLogger(__name__)


class Example(NamedTuple):
    """Its last token counts."""

    token_ids: NDArray[np.int32]
    counts: NDArray[np.bool_]

    @property
    def computed(self) -> int:
        """The last token is only a target."""
        return len(self.token_ids) - 1


def batch_of(examples: Sequence[Example]) -> Batch:
    edges = np.cumsum([0, *(example.computed for example in examples)]).tolist()
    outputs = np.flatnonzero(np.concatenate([example.counts[1:] for example in examples]))
    return Batch(
        token_ids=np.concatenate([example.token_ids[:-1] for example in examples], dtype=np.int64),
        positions=np.concatenate([np.arange(example.computed) for example in examples]),
        spans=list(pairwise(edges)),
        outputs=outputs,
        targets=np.concatenate([example.token_ids[1:] for example in examples], dtype=np.int64)[outputs],
    )


class ExampleReader:
    def __init__(self, model: ResolvedModel, task: TrainConfig) -> None:
        self._model, self._task = model, task
        self._end_tokens = model.end_tokens()
        self._tool_format = tool_formats()[name] if (name := model.tool_format()) else None

    def read(self, key: str, path: str) -> list[list[Example]]:
        """The examples of each record that has any."""
        found, emptied = [], []
        for origin, record in checked_records(key, path, TRAINING_RECORD):
            with located(origin):
                examples = [example for marked in self._marked(record) if (example := self._fitted(*marked))]
            if examples:
                found.append(examples)
            else:
                emptied.append(origin)
        if not found:
            why = f" with a token that counts within task.max_seq_len={self._task.max_seq_len}" * bool(emptied)
            raise InputError(f"{key}: {path} holds no records{why}")
        if emptied:
            log.warning("truncation left out %d record(s) whole; the first is %s", len(emptied), emptied[0])
        return found

    def _fitted(self, token_ids: list[int], answers: list[slice]) -> Example | None:
        counts, limit = np.zeros(len(token_ids), np.bool_), self._task.max_seq_len
        for answer in answers:
            counts[max(1, answer.start) : answer.stop] = True
        if not counts.any():
            raise InputError("no token counts towards the loss: a sequence's first token has no probability")
        self._model.refuse_foreign(token_ids)
        if counts[limit:].any() and not self._task.truncate:
            raise InputError(
                f"it has {np.flatnonzero(counts)[-1] + 1} tokens, more than task.max_seq_len={limit}; "
                "raise that, or set task.truncate=true" + self._model.length_cure(len(token_ids))
            )
        if not len(counted := np.flatnonzero(counts[:limit])):
            return None
        return Example(np.array(token_ids[: counted[-1] + 1], np.int32), counts[: counted[-1] + 1])

    def _marked(self, record: Record) -> list[Marked]:
        if "messages" in record:
            return self._conversation(record["messages"], record, "give `text` records")
        if "prompt" in record and self._task.chat:
            turns = {"user": record["prompt"], "assistant": record["completion"]}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            return self._conversation(messages, record, "set task.chat=false")
        if record.get("tools"):
            raise InputError("`tools` go through the chat template; give `messages`, or a `prompt` with task.chat=true")
        tokenizer, prompt = self._model.tokenizer, record.get("prompt", "")
        before, whole = (
            tokenizer.encode_open(text) for text in (prompt, prompt + record.get("completion", record.get("text")))
        )
        if not set(whole[-1:]) & set(self._end_tokens):
            whole += self._end_tokens[:1]
        return [(whole, [slice(shared_length(before, whole), None)])]

    def _conversation(self, messages: Sequence[Message], record: Record, cure: str) -> list[Marked]:
        chat = self._model.chat_encoder(self._task.chat_date, self._task.chat_variables, cure)
        return chat.examples(messages, self._end_tokens, record.get("tools", ()), self._tool_format)
