# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.config.sections import ReasoningConfig, ShardConfig
from typing import Literal

@dataclass(frozen=True)
class StructuredConfig(TaskConfig):
    name: Literal["structured"]
    prompts: tuple[str, ...] | str
    chat: bool
    samples: int
    chat_date: str | None
    chat_variables: Mapping[str, object]
    match: Literal["exact", "contains", "regex", "tool_calls"] | None
    shard: ShardConfig | None
    schema: Mapping[str, object] | str | None
    regex: str | None
    choices: tuple[str, ...] | None
    max_whitespace: int
    max_output_chars: int | Literal["auto"]
    reasoning: ReasoningConfig | None
