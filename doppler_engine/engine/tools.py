"""The tools that a prompt record offers. We only read the calls that a model writes, and never run one."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from doppler_engine.engine.records import Record
from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.text.reasoning import formats
from doppler_engine.text.tool_calls import Json, ToolFormat, tool_formats

if TYPE_CHECKING:
    from doppler_engine.engine.tool_constraint import ToolGrammars


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    parameters: Mapping[str, Json]  # by a tool's name
    grammars: "ToolGrammars | None"  # if there is anything to enforce


def offered(record: Record) -> list[Json]:
    """What the chat template sees. A model that may call nothing is shown nothing."""
    return [] if record.get("tool_choice") == "none" else list(record.get("tools", ()))


def tools_of(model: ResolvedModel, record: Record) -> Tools | None:
    choice = record.get("tool_choice", "auto")
    if not (functions := [tool["function"] for tool in offered(record)]):
        if choice not in ("auto", "none"):
            raise InputError("`tool_choice` asks for a call, but there are no `tools`")
        return None
    form, names = _format_of(model), [function["name"] for function in functions]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two of the `tools` are called {repeated[0]!r}")
    parameters = {function["name"]: function.get("parameters", {}) for function in functions}
    schemas = {each["name"]: parameters[each["name"]] if each.get("strict") else None for each in functions}
    is_parallel = record.get("parallel_tool_calls", True)
    if isinstance(choice, dict):
        if (name := choice["function"]["name"]) not in names:
            raise InputError(f"`tool_choice` names {name!r}, which is none of the `tools`{did_you_mean(name, names)}")
        schemas, is_parallel = {name: schemas[name]}, False
    if choice == "auto" and is_parallel and all(schema is None for schema in schemas.values()):
        return Tools(form, parameters, None)
    from doppler_engine.engine.tool_constraint import grammars_of  # others need not wait for the grammars

    return Tools(form, parameters, grammars_of(model, json.dumps(schemas), is_parallel, choice != "auto"))


def _format_of(model: ResolvedModel) -> ToolFormat:
    name, reasoning = model.sampling.tool_format, model.sampling.reasoning_format
    if name is None:
        raise InputError(
            "`tools` need a sampling.tool_format, which is null, or `auto` with none in the chat template; "
            f"the formats are {', '.join(tool_formats())}"
        )
    form = tool_formats()[name]
    fitting = [key for key, each in formats().items() if set(form.leads) <= set(each.states)]
    if form.leads and reasoning not in fitting:
        raise InputError(f"sampling.tool_format={name} needs sampling.reasoning_format={fitting[0]}")
    return form
