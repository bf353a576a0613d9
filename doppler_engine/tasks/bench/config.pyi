# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from typing import Literal

@dataclass(frozen=True)
class BenchConfig(TaskConfig):
    name: Literal["bench"]
    prompt_tokens: int
    sequences: int
    repeats: int
    warmup_seconds: float
