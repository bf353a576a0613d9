"""From the body of an OpenAI request to a ClientRequest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from doppler_engine.config.schema import find_faults, load_schema
from doppler_engine.config.sections import SamplingConfig
from doppler_engine.engine.records import Record
from doppler_engine.errors import did_you_mean
from doppler_engine.server.errors import ApiError, invalid

Body = dict[str, Any]

_SAMPLING = [field.name for field in fields(SamplingConfig)]
_ECHOED = ("parsed", "annotations", "index", "parsed_arguments")  # what clients add to an answer or its calls
_OF_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_VERBATIM = ("schema", "parameters", "tool_calls", "chat_template_kwargs")  # where null is a value


@dataclass(frozen=True)
class ClientRequest:
    """A request, and how its reply is to look.

    Its values are of the right types and ranges. What is None, or not in `sampling`, comes from the config.
    """

    model: str | None
    records: list[Record]  # a `prompt` gets no chat template
    chat_variables: Mapping[str, Any]  # over the config's
    samples: int | None
    seed: int | None  # but for this: None draws a fresh one
    sampling: Mapping[str, Any]  # as in a config, except that `max_tokens` may be 0
    form: dict[str, Any] | Literal["text"] | None  # a JSON Schema, or free text
    streams: bool
    echoes: bool
    has_logprobs: bool
    has_usage_chunk: bool
    parameters: dict[str, str]  # what its route calls those parts that go by another name

    def refusal(self, part: str, problem: str, code: str = "invalid_value") -> ApiError:
        """`part` names the field of the request, or of its `sampling`, that is at fault."""
        return invalid(self.parameters.get(part, part), problem, code)


def read_chat(raw: bytes) -> ClientRequest:
    body = _checked(raw, "request.chat.json")
    parameters = {"records": "messages"}
    if "max_completion_tokens" in body:
        if body.setdefault("max_tokens", body["max_completion_tokens"]) != body["max_completion_tokens"]:
            raise invalid("max_tokens", "contradicts max_completion_tokens; give one of them")
        parameters["max_tokens"] = "max_completion_tokens"
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise invalid("top_logprobs", "needs `logprobs: true`")
    variables = body.setdefault("chat_template_kwargs", {})
    parameters |= {f"chat_variables.{name}": f"chat_template_kwargs.{name}" for name in variables}
    if (effort := body.get("reasoning_effort")) is not None:
        if variables.setdefault("reasoning_effort", effort) != effort:
            raise invalid("reasoning_effort", "contradicts chat_template_kwargs.reasoning_effort; give one of them")
        parameters["chat_variables.reasoning_effort"] = "reasoning_effort"
    messages = list(map(_without_echoes, body["messages"]))
    record = {"messages": messages} | {name: body[name] for name in _OF_TOOLS if name in body}
    return _request(body, [record], body.get("logprobs", False), parameters)


def _without_echoes(node: Any) -> Any:
    """A message, or one of its calls. A template may write a whole call into the prompt."""
    if isinstance(node, list):
        return list(map(_without_echoes, node))
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key not in _ECHOED}
    return kept | {key: _without_echoes(kept[key]) for key in ("tool_calls", "function") if key in kept}


def read_completion(raw: bytes) -> ClientRequest:
    body = _checked(raw, "request.completion.json")
    if body.get("max_tokens") == 0 and not body.get("echo"):
        raise invalid("max_tokens", "can be 0 only with `echo`")
    if "logprobs" in body:
        body["top_logprobs"] = body["logprobs"]
    given = body["prompt"]
    prompts = given if isinstance(given, list) and isinstance(given[0], str | list) else [given]
    records: list[Record] = [{"token_ids" if isinstance(each, list) else "prompt": each} for each in prompts]
    return _request(body, records, "logprobs" in body, {"records": "prompt", "top_logprobs": "logprobs"})


def _request(body: Body, records: list[Record], has_logprobs: bool, parameters: dict[str, str]) -> ClientRequest:
    if body.get("top_k") in (0, -1):
        body["top_k"] = None
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    return ClientRequest(
        model=body.get("model"),
        records=records,
        chat_variables=body.get("chat_template_kwargs", {}),
        samples=int(body["n"]) if "n" in body else None,  # JSON Schema takes 2.0 for an integer
        seed=int(body["seed"]) if "seed" in body else None,
        sampling={name: body[name] for name in _SAMPLING if name in body},
        form=_form(body["response_format"]) if "response_format" in body else None,
        streams=body.get("stream", False),
        echoes=body.get("echo", False),
        has_logprobs=has_logprobs,
        has_usage_chunk=body.get("stream_options", {}).get("include_usage", False),
        parameters=parameters,
    )


def _form(given: Body) -> dict[str, Any] | Literal["text"]:
    if (given["type"] == "json_schema") != ("json_schema" in given):
        raise invalid("response_format.json_schema", "goes with the type json_schema, and only with that")
    if given["type"] == "text":
        return "text"
    return given["json_schema"]["schema"] if "json_schema" in given else {"type": "object"}


def _checked(raw: bytes, schema: str) -> Body:
    try:
        if not isinstance(parsed := json.loads(raw), dict):
            raise ValueError("it is not an object")
        body: Body = _without_nulls(parsed)
        faults = find_faults(body, schema)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, "invalid_json", f"the body cannot be read as a JSON object: {reason}") from error
    known = load_schema(schema)["properties"]
    if unknown := [name for name in body if name not in known]:
        name = unknown[0]
        advice = did_you_mean(name, known) or f"; the parameters are {', '.join(known)}"
        raise ApiError(400, "unsupported_parameter", f"{name}: is not implemented{advice}", name)
    inert = load_schema("request.json")["$defs"]["inert"]["$defs"]
    for name, problem in (fault for fault in faults if fault.key in inert):
        raise ApiError(400, "unsupported_parameter", f"{name}: is not implemented, so it {problem}", name)
    if faults:
        raise ApiError(
            400, "invalid_value", "; ".join(f"{key}: {problem}" for key, problem in faults[:8]), faults[0].key
        )
    return body


def _without_nulls(node: Any) -> Any:
    """Clients write null for what they leave out, also in a message that they send back."""
    if isinstance(node, list):
        return [_without_nulls(item) if isinstance(item, dict) else item for item in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if value is not None}
    return {key: value if key in _VERBATIM else _without_nulls(value) for key, value in kept.items()}
