# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.config.sections import DataConfig, ShardConfig
from typing import Literal

@dataclass(frozen=True)
class ScoreConfig(TaskConfig):
    name: Literal["score"]
    prompts: tuple[str, ...] | str | None
    data: DataConfig | None
    context: str | None
    text: str | None
    words: str | None
    bytes: str | None
    window: int | Literal["auto"]
    stride: int | Literal["auto"]
    reference: str | None
    shard: ShardConfig | None
