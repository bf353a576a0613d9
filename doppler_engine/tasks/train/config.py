"""The views of task=train."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    target_modules: tuple[str, ...]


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
class TrainConfig:
    name: Literal["train"]
    data: str
    validation: str | float | None
    chat: bool
    chat_date: str | None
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
