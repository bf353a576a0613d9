# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from typing import Literal

@dataclass(frozen=True)
class LoraConfig:
    source: str | None
    rank: int
    alpha: float
    target_modules: tuple[Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], ...]

@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float
    warmup_steps: int
    decay: Literal["cosine", "linear", "none"]
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_gradient_norm: float | None

@dataclass(frozen=True)
class TrainConfig(TaskConfig):
    name: Literal["train"]
    data: str
    validation: str | float | None
    chat: bool
    chat_date: str | None
    chat_variables: Mapping[str, object]
    max_seq_len: int
    truncate: bool
    lora: LoraConfig
    optimizer: OptimizerConfig
    epochs: int
    max_steps: int | None
    shuffle: bool
    batch_size: int
    gradient_accumulation: int
    loss_chunk: int
    validate_every: int | None
    checkpoint_every: int | None
