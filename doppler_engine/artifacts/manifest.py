"""A checkpoint's files, digests and tensor locations in any format, and what a tensor's name says of its role."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from doppler_engine.errors import InputError

Kind = Literal["safetensors", "gguf", "rdrr"]
Algorithm = Literal["sha256", "blake3"]
# Quantisation blocks run along each row, along each column, or through the flattened tensor.
Layout = Literal["row", "col", "flat"]
Role = Literal["embedding", "lm_head", "matmul", "norm", "router", "expert", "other"]
# The first that matches wins.
_ROLES: tuple[tuple[str, Role], ...] = (
    (r"norm|\bln_", "norm"),
    (r"\b(router|shared_expert_gate|ffn_gate_inp(_shexp)?|(mlp|block_sparse_moe)\.gate)\.", "router"),
    (r"(bias|_scales)$|conv1d|conv\.conv\.|\b(wpe|position_embd)\.", "other"),
    (r"\b(embed_tokens(_per_layer)?|embed_in|wte|token_embd)\.weight$", "embedding"),
    (r"(\blm_head|^embed_out|^output)\.weight$", "lm_head"),
    (r"\bexperts\.|_exps\.|block_sparse_moe\.", "expert"),
    (r"\.weight$", "matmul"),
)


class ListedFile(NamedTuple):
    """A file, with its expected size and digest where those are known."""

    name: str
    size: int | None
    algorithm: Algorithm
    digest: str | None


class FileSpan(NamedTuple):
    file: str
    offset: int
    size: int


class TensorEntry(NamedTuple):
    """Where and how a tensor is stored. `dtype` is GGML's name, and `shape` has the outermost axis first."""

    dtype: str
    shape: tuple[int, ...]
    layout: Layout
    spans: tuple[FileSpan, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    weights: tuple[ListedFile, ...]
    auxiliary: tuple[ListedFile, ...]
    tensors: dict[str, TensorEntry]

    @property
    def files(self) -> tuple[ListedFile, ...]:
        return *self.weights, *self.auxiliary


def inside_name(name: str, named_by: object) -> str:
    """Returns `name`, refusing a path that could leave the folder on any operating system."""
    if PureWindowsPath(name).drive or {"\\", "\0"} & set(name) or {"", ".", ".."} & set(name.split("/")):
        raise InputError(f"{named_by} names {name!r}, which is outside the checkpoint's folder")
    return name


def add_tensors(tensors: dict[str, TensorEntry], more: dict[str, TensorEntry], origin: object) -> None:
    if repeated := sorted(more.keys() & tensors.keys()):
        raise InputError(f"{origin} holds {repeated[0]}, which another shard holds too")
    tensors |= more


def role_of(name: str) -> Role:
    return next((role for pattern, role in _ROLES if re.search(pattern, name)), "other")


def group_of(name: str) -> str:
    role = role_of(name)
    if not (layer := re.search(r"\b(?:layers|blk|h)\.(\d+)\.", name)):
        return "embed" if role == "embedding" else "head" if role in ("lm_head", "norm") else "other"
    expert = re.search(r"\bexperts\.(\d+)\.", name)
    return f"layer.{layer[1]}" + (f".expert.{expert[1]}" if expert else ".shared" if role == "router" else "")


def is_transposed(name: str, model_type: str) -> bool:
    """Whether a weight matrix is stored as [input, output]."""
    patterns = {"gpt2": r"\.c_(attn|proj|fc)\.weight$", "gpt_oss": r"\.experts\.\w+_proj$"}
    return model_type in patterns and bool(re.search(patterns[model_type], name))
