"""The view of the `server` section."""

from dataclasses import dataclass

from doppler_engine.config.views import ReasoningConfig


@dataclass(frozen=True)
class ResponseFormatConfig:
    max_whitespace: int
    max_output_chars: int
    reasoning: ReasoningConfig | None


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    api_key_file: str | None
    model_name: str
    max_body_bytes: int
    max_queue: int
    max_choices: int
    max_top_logprobs: int
    max_schema_chars: int
    score_prompts: bool
    response_format: ResponseFormatConfig
    stall_seconds: float
    shutdown_seconds: float
