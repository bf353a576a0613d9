"""The views of task=train."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    target_modules: tuple[str, ...]


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float
    warmup_steps: int
    decay: Literal["cosine", "linear", "none"]
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_gradient_norm: float | None


@dataclass(frozen=True)
class TrainTask:
    name: Literal["train"]
    data: str
    validation: str | float | None
    chat: bool
    chat_date: str | None
    max_seq_len: int
    truncate: bool
    lora: Lora
    optimizer: Optimizer
    epochs: int
    max_steps: int | None
    shuffle: bool
    batch_size: int
    gradient_accumulation: int
    loss_chunk: int
    validate_every: int | None
    checkpoint_every: int | None
