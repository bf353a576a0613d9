"""From a client's request to a job. It touches no device, so it may run on any thread while the engine steps."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.random_checkpoint import PREFIX
from doppler_engine.artifacts.sources import is_hub_id
from doppler_engine.backends.interface import TEMPLATES
from doppler_engine.bundled import CONF
from doppler_engine.config.root import decided, shared_fields
from doppler_engine.config.sections import SamplingConfig, ServerConfig
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.outputs import Scoring, start_output
from doppler_engine.engine.records import PROMPT_RECORD
from doppler_engine.engine.request import (
    Prompt,
    PromptOptions,
    PromptTooLongError,
    Request,
    prepare_prompt,
    refuse_tools_with_form,
)
from doppler_engine.engine.structured import Constraint, OutputFormat, constraint_of
from doppler_engine.engine.tools import tools_of
from doppler_engine.errors import ConfigError, Fault, InputError, did_you_mean
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.resolve import refuse_idle_limit
from doppler_engine.server.errors import ApiError
from doppler_engine.server.jobs import Choice, ServerJob
from doppler_engine.server.parameters import ClientRequest

_SEED_BITS = 53  # JavaScript could not send a wider one back
_TOO_LONG = "context_length_exceeded"


def base_name(source: str) -> str:
    """The model's name for clients: a hub id, or a path without its folders."""
    return source if is_hub_id(source) else PurePath(source).name


def model_names(base: str, adapters: list[str]) -> dict[str, list[str]]:
    """The adapters that each name stands for. The last name has them all, as a run would."""
    if base in adapters:
        raise InputError(f"an adapter is called {base}, as the model is; rename it, or set server.model_name")
    return {base: [], **{name: [name] for name in adapters}, **({"+".join(adapters): adapters} if adapters else {})}


def model_digest(core: EngineCore, digests: Digests) -> bytes:
    """A digest of all that the model's results depend on. Files count by content, so a copy has the same."""
    config, source = core.model.config, core.model.config.model.source
    digests_of_kernels = core.plans[0].kernel_digests  # on a GPU, only that of the templates is the same at any size
    described = {
        "files": sorted(map(digests.of, core.model.own_files())),
        "random": [source, config.seed] if source.startswith(PREFIX) else None,
        "arithmetic": config.arithmetic.name,
        "quantize": config.model.quantize,
        "interventions": own.digest("").hex() if (own := core.model.interventions.choose(None)) else None,
        "cache": [core.capacity.cache_dtype, core.capacity.compression],
        "kernels": [to_tree(config.kernels), digests_of_kernels.get(TEMPLATES, digests_of_kernels)],
        "device": to_tree(core.plans[0].device),
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).digest()


def fingerprint(model: bytes, adaptation: Adaptation | None) -> str:
    return "fp_" + hashlib.sha256(model + (adaptation.digest if adaptation else b"")).hexdigest()[:16]


def _chat_max_tokens(model: ResolvedModel, server: ServerConfig) -> int:
    """Chat clients expect a whole answer, and the stock `sampling.max_tokens` is for short experiments."""
    configured = decided(model.sampling.max_tokens)
    if server.chat_max_tokens != "auto":
        return server.chat_max_tokens or configured
    if configured != read_yaml(CONF / "sampling" / "greedy.yaml")["max_tokens"]:
        return Decisions().note("server.chat_max_tokens", configured, "sampling.max_tokens, which was changed")
    return Decisions().note("server.chat_max_tokens", model.config.kv_cache.max_seq_len, "the whole context")


class Intake:
    def __init__(self, model: ResolvedModel, server: ServerConfig, configured: Constraint | None) -> None:
        self._model, self._server, self._configured = model, server, configured
        self._options = replace(shared_fields(PromptOptions, model.config.task), chat=False, match=None)
        self._chat_max_tokens = _chat_max_tokens(model, server)
        try:
            self._compiled({})  # reads the vocabulary now, or the first requests with a schema would each read it
        except ConfigError as error:
            # Where no grammar can work, plain requests still do, and one with a schema is told why.
            if server.response_format.reasoning:
                faults = (Fault(key.replace("task.", "server.response_format."), why) for key, why in error.faults)
                raise ConfigError(faults) from error

    def job(
        self, request: ClientRequest, current: ResolvedModel, models: dict[str, list[str]], digest: bytes
    ) -> ServerJob:
        """`current` has the adapters that `models` names."""
        name = [*models][-1] if request.model is None else request.model
        if name not in models:
            known = f"(known: {', '.join(models)}){did_you_mean(name, models)}"
            raise ApiError(404, "model_not_found", f"there is no model {name!r} {known}", "model")
        samples = current.config.task.samples if request.samples is None else request.samples
        self._refuse_excess(request, samples)
        seed = secrets.randbits(_SEED_BITS) if request.seed is None else request.seed
        sampling = self._sampling(request)
        options = self._prompt_options(request)
        constraint = self._constraint(request)
        self._refuse_bad_tools(request, constraint)
        prompts = [
            self._prompt(current, options, request, index, models[name]) for index in range(len(request.records))
        ]
        if "max_reasoning_tokens" in request.sampling:
            with _blaming(request, "max_reasoning_tokens"):
                refuse_idle_limit(sampling, bool(constraint))
        scored = {
            prompt.id: Scoring(
                Request(prompt, 0, scored=len(prompt.token_ids) - 1, scored_top=sampling.top_logprobs, is_echo=True)
            )
            for prompt in prompts
            if request.echoes and request.has_logprobs and len(prompt.token_ids) > 1
        }

        def choice(prompt: Prompt, index: int) -> Choice:
            generating = Request(prompt, index, sampling, seed, constraint)
            completion: Any = start_output(current, generating) if sampling.max_tokens else None
            return Choice(prompt, scored.get(prompt.id), completion)

        return ServerJob(
            model=name,
            seed=seed,
            fingerprint=fingerprint(digest, prompts[0].adaptation),
            prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts),
            streams=request.streams,
            scored=list(scored.values()),
            choices=[choice(prompt, index) for prompt in prompts for index in range(samples)],
        )

    def _refuse_excess(self, request: ClientRequest, samples: int) -> None:
        server = self._server
        if (choices := len(request.records) * samples) > server.max_choices:
            problem = f"{choices} samples in all are more than server.max_choices={server.max_choices}"
            raise request.refusal("n" if samples > 1 else "records", problem)
        if request.sampling.get("top_logprobs", 0) > server.max_top_logprobs:
            raise request.refusal("top_logprobs", f"is more than server.max_top_logprobs={server.max_top_logprobs}")
        if request.echoes and request.has_logprobs and not server.score_prompts:
            raise request.refusal("echo", "gives no log-probabilities with server.score_prompts=false")

    def _refuse_bad_tools(self, request: ClientRequest, constraint: Constraint | None) -> None:
        """Ahead of the prompt, so that the error names the right parameter."""
        record = request.records[0]
        if tools := record.get("tools"):
            functions = [tool["function"] for tool in tools]
            if strict := [each.get("parameters") for each in functions if each.get("strict")]:
                self._refuse_large(request, "tools", strict)
        with _blaming(request, "tools" if tools else "tool_choice"):
            refuse_tools_with_form(record, constraint)
            tools_of(self._model, record)

    def _refuse_large(self, request: ClientRequest, part: str, schema: object) -> None:
        size = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
        if size > (most := self._server.max_schema_chars):
            raise request.refusal(part, f"the schema has {size} characters, more than server.max_schema_chars={most}")

    def _sampling(self, request: ClientRequest) -> SamplingConfig:
        limit = {"max_tokens": self._chat_max_tokens} if "messages" in request.records[0] else {}
        sampling: SamplingConfig = from_tree(
            SamplingConfig, to_tree(self._model.sampling) | limit | dict(request.sampling)
        )
        if sampling.logit_bias:
            with _blaming(request, "logit_bias"):
                self._model.refuse_foreign(list(sampling.logit_bias))
        return sampling

    def _prompt_options(self, request: ClientRequest) -> PromptOptions:
        if not request.chat_variables:
            return self._options
        try:
            self._model.template("use /v1/completions").refuse_unread(request.chat_variables)
        except ConfigError as error:
            key, problem = error.faults[0]
            raise request.refusal(key.removeprefix("task."), problem) from error
        except InputError as error:
            raise request.refusal("records", str(error)) from error
        return replace(self._options, chat_variables={**self._options.chat_variables, **request.chat_variables})

    def _prompt(
        self, model: ResolvedModel, options: PromptOptions, request: ClientRequest, index: int, adapters: list[str]
    ) -> Prompt:
        with _blaming(request, "records"):
            room = int(request.sampling.get("max_tokens") != 0)  # a request may ask only for its prompt's echo
            record = PROMPT_RECORD.checked({**request.records[index], "adapters": adapters})
            prompt = prepare_prompt(model, options, record, index, room)
        # The config's own limit is cut to the room that is left, as in a run. A request's is a promise.
        length, wanted = len(prompt.token_ids), request.sampling.get("max_tokens", 0)
        if length + wanted > (context := model.config.kv_cache.max_seq_len):
            problem = f"{wanted} tokens after a prompt of {length} are more than kv_cache.max_seq_len={context}"
            raise request.refusal("max_tokens", problem + model.length_cure(length + wanted), _TOO_LONG)
        return prompt

    def _constraint(self, request: ClientRequest) -> Constraint | None:
        if isinstance(schema := request.form, dict):  # and so never a text, which a task takes for a path
            self._refuse_large(request, "response_format", schema)
            with _blaming(request, "response_format"):
                constraint: Constraint | None = self._compiled(schema)
        else:
            constraint = None if request.form == "text" else self._configured
        if constraint and request.sampling.get("stop"):
            raise request.refusal("stop", "cannot go with a structured output, which it would end half-way")
        return constraint

    def _compiled(self, schema: dict[str, Any]) -> Constraint:
        return constraint_of(self._model, OutputFormat(schema, None, None, **vars(self._server.response_format)))


@contextmanager
def _blaming(request: ClientRequest, part: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        key, problem = error.faults[0]
        raise request.refusal(
            part, problem if key in ("task.schema", f"sampling.{part}") else f"the server's {key} {problem}"
        ) from error
    except InputError as error:
        code = _TOO_LONG if isinstance(error, PromptTooLongError) else "invalid_value"
        raise request.refusal(part, str(error), code) from error
