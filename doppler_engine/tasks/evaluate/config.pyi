# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.config.sections import DataConfig, ShardConfig
from typing import Literal

@dataclass(frozen=True)
class FewshotConfig:
    count: int
    source: str | tuple[str, ...] | None
    subset: str | None
    split: str | None
    revision: str | None
    where: str | None
    shuffle: bool | int
    per_question: bool
    same: str | None
    answer: str | None
    separator: str
    as_turns: bool

@dataclass(frozen=True)
class EvaluateConfig(TaskConfig):
    name: Literal["evaluate"]
    data: DataConfig
    prompt: str | tuple[str, ...]
    target: str | int | float | tuple[str, ...]
    choices: str | tuple[str, ...] | None
    system: str | None
    chat: bool
    chat_date: str | None
    chat_variables: Mapping[str, object]
    tools: str | None
    fewshot: FewshotConfig | None
    truncate: bool
    samples: int
    extract: str | None
    occurrence: Literal["first", "last"]
    grader: str | None
    by: str | None
    cluster: str | None
    shard: ShardConfig | None
