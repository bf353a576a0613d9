"""From a job's updates to OpenAI's replies and chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from doppler_engine.engine.outputs import Token
from doppler_engine.engine.request import Prompt
from doppler_engine.engine.results import StructuredResult, ToolCall
from doppler_engine.server.jobs import ServerJob, Update
from doppler_engine.server.parameters import ClientRequest
from doppler_engine.text.reasoning import joined
from doppler_engine.text.stream import Detokenizer, Spelling

Json = dict[str, Any]


class Reply(ABC):
    """Beyond OpenAI's fields, it has the `seed`, and a choice has its `token_ids`."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, request: ClientRequest, job: ServerJob, spelling: Spelling) -> None:
        self._request = request
        self._spelling = spelling
        self._prompt_tokens = job.prompt_tokens
        self._tokens = 0
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if job.streams else self.OBJECT,
            "created": int(time.time()),
            "model": job.model,
            "system_fingerprint": job.fingerprint,
            "seed": job.seed,
        }

    def whole(self, updates: list[Update]) -> Json:
        choices = [self._choice(update) for update in sorted(updates, key=lambda update: update.choice)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, update: Update) -> Json:
        usage = {"usage": None} if self._request.has_usage_chunk else {}
        return self._head | {"choices": [self._choice(update)]} | usage

    def closing_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._request.has_usage_chunk else []

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, update: Update) -> Json:
        self._tokens += len(update.tokens)
        result = update.result
        reason = result.finish_reason if result else "length" if update.is_last else None
        has_called = reason == "stop" and result and result.tool_calls
        choice = {"index": update.choice, **self._content(update)}
        choice["finish_reason"] = "tool_calls" if has_called else reason
        if result and result.tool_call_error:
            choice["tool_call_error"] = result.tool_call_error
        choice["token_ids"] = [token.id for token in update.tokens]
        return choice | ({"error": result.error} if isinstance(result, StructuredResult) and result.error else {})

    @abstractmethod
    def _content(self, update: Update) -> Json: ...


def _reasoning(update: Update) -> Json:
    """The reasoning of a structured output, which is no part of its text."""
    result = update.result
    reasoning = result.reasoning if isinstance(result, StructuredResult) else None
    return {} if reasoning is None else {"reasoning_content": reasoning}


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, update: Update) -> Json:
        message: Json = ({"role": "assistant"} if update.prompt else {}) | {
            "content": joined(update.message, reasoning=False)
        }
        thought = joined(update.message, reasoning=True)
        message |= {"reasoning_content": thought} if thought else _reasoning(update)
        if update.result and (calls := update.result.tool_calls):
            message["tool_calls"] = [self._call(*each) for each in enumerate(calls)]
            message["content"] = message["content"] or None
        logprobs = {"content": list(map(self._entry, update.tokens))} if self._request.has_logprobs else None
        return {"delta" if self._request.streams else "message": message, "logprobs": logprobs}

    def _call(self, index: int, call: ToolCall) -> Json:
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        return {**call, "function": function} | ({"index": index} if self._request.streams else {})

    def _entry(self, token: Token) -> Json:
        others = [self._spelt(other["token_id"], other["logprob"]) for other in token.top]
        return self._spelt(token.id, token.logprob) | {"top_logprobs": others}

    def _spelt(self, token: int, logprob: float) -> Json:
        return {"token": self._spelling.name_of(token), "logprob": logprob, "bytes": [*self._spelling.bytes_of(token)]}


class CompletionReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: ClientRequest, job: ServerJob, spelling: Spelling) -> None:
        super().__init__(request, job, spelling)
        self._offsets: dict[int, int] = {}  # by choice: where its next token's text begins, counting the prompt's

    def _content(self, update: Update) -> Json:
        echoed = update.prompt if self._request.echoes else None
        text = (echoed.text if echoed else "") + update.text
        return {"text": text, "logprobs": self._logprobs(update) if self._request.has_logprobs else None} | _reasoning(
            update
        )

    def _logprobs(self, update: Update) -> Json:
        ids: list[int] = []
        offsets: list[int] = []
        scored: list[Token | None] = []
        if prompt := update.prompt:
            self._offsets[update.choice] = len(prompt.text)
            if self._request.echoes:
                ids, offsets, scored = [*prompt.token_ids], self._offsets_in(prompt), [None, *update.prompt_scores]
        # Evaluations ask for one token after an echo and discard the last entry, so a stop token must have one too.
        stop = [update.stop_token] if update.stop_token and self._request.echoes else []
        for token in update.tokens + stop:
            ids.append(token.id)
            offsets.append(self._offsets[update.choice])
            scored.append(token)
            self._offsets[update.choice] += len(token.text)
        return {
            "tokens": list(map(self._spelling.name_of, ids)),
            "token_logprobs": [token.logprob if token else None for token in scored],
            "top_logprobs": [self._likeliest(token) if token else None for token in scored],
            "text_offset": offsets,
        }

    def _offsets_in(self, prompt: Prompt) -> list[int]:
        """The start tokens that the tokenizer put before a text take up none of it."""
        tokenizer = self._spelling.tokenizer
        assert isinstance(prompt.id, int)
        start, is_text = tokenizer.start_tokens(), "prompt" in self._request.records[prompt.id]
        added = len(start) if is_text and not prompt.text.startswith(tokenizer.decode(start)) else 0
        detokenizer, offsets, place = Detokenizer(tokenizer, ()), [0] * added, 0
        for token in prompt.token_ids[added:]:
            offsets.append(min(place, len(prompt.text)))
            place += len(detokenizer.push(token))
        return offsets

    def _likeliest(self, token: Token) -> dict[str, float]:
        """The top log-probabilities and, as with OpenAI, the token's own. Of equal spellings the likeliest stands."""
        found: dict[str, float] = {}
        for other, logprob in [*((each["token_id"], each["logprob"]) for each in token.top), (token.id, token.logprob)]:
            found.setdefault(self._spelling.name_of(other), logprob)
        return found
