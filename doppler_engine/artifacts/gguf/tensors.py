"""GGUF's tensors under Transformers' names, with whatever llama.cpp's converter did to them undone."""

import logging
import re
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from typing import Any

import numpy as np

from doppler_engine.arrays import Ints
from doppler_engine.artifacts import views
from doppler_engine.artifacts.gguf.header import Metadata
from doppler_engine.artifacts.gguf.settings import ROPE_TENSORS, GgufArchitecture
from doppler_engine.artifacts.tensor import BLOCKS, Tensor
from doppler_engine.errors import InputError

log = logging.getLogger(__name__)


def transformers_tensors(
    architecture: GgufArchitecture, own: Metadata, layers: int, stored: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The renamed tensors. One that the architecture does not list keeps its name, and is refused as unused."""
    tensors: dict[str, Tensor] = {}
    used, widened = set(ROPE_TENSORS), set()
    for sources, name, steps in _recipes(architecture, layers):
        if not all(source in stored for source in sources):
            continue
        used.update(sources)
        parts = [stored[source] for source in sources]
        tensor = parts[0]
        if len(parts) > 1:
            _require(len(tensor.shape) > 1 and all(part.shape == tensor.shape for part in parts), tensor, own)
            how, *steps = steps
            tensor = views.stacked(parts) if how == "rows" else views.joined(parts, alternating=how == "alternating")
        for step in steps:
            tensor = _STEPS[step](tensor, own)
        if parts[0].format in BLOCKS and (views.untransposed(tensor) or tensor).format not in BLOCKS:
            widened.add(re.sub(r"^blk\.\d+\.", "", sources[0]))
        if "{expert}" in name:
            _require(len(tensor.shape) == 3, tensor, own)
            tensors |= {name.format(expert=index): views.entry(tensor, index) for index in range(tensor.shape[0])}
        else:
            tensors[name] = tensor
    if widened:
        log.info("%s: %s must be rearranged, and so decoded to f32 at load", own.origin, ", ".join(sorted(widened)))
    extra_blocks = tuple(f"blk.{block}." for block in range(layers, own.count("block_count")))
    return tensors | {
        name: tensor for name, tensor in stored.items() if name not in used and not name.startswith(extra_blocks)
    }


def _recipes(architecture: GgufArchitecture, layers: int) -> Iterator[tuple[list[str], str, list[str]]]:
    tables: list[tuple[str, str, dict[str, Any]]] = [("", "", architecture.tensors)]
    tables += [
        (f"blk.{layer}.", f"{architecture.layer_prefix}.{layer}.", architecture.layer_tensors)
        for layer in range(layers)
    ]
    for their_prefix, our_prefix, table in tables:
        for sources, recipe in table.items():
            name, *steps = [recipe] if isinstance(recipe, str) else recipe
            for suffix in ("", ".weight", ".bias"):
                names = [their_prefix + source.partition("#")[0] + suffix for source in sources.split(" + ")]
                yield names, our_prefix + name + suffix, steps


def _require(holds: bool, tensor: Tensor, own: Metadata) -> None:
    if not holds:
        raise InputError(f"{own.origin}: the shape {list(tensor.shape)} of {tensor.name} contradicts the metadata")


def _unpaired(tensor: Tensor, own: Metadata, heads: int) -> Tensor:
    """Undoes GGUF's RoPE permutation: it interleaves each pair's rows, which Transformers keeps half a head apart."""
    _require(tensor.shape[0] % (2 * heads) == 0, tensor, own)
    return views.rows_in_order(tensor, np.arange(tensor.shape[0]).reshape(heads, -1, 2).transpose(0, 2, 1).ravel())


def _head_by_head(tensor: Tensor, own: Metadata) -> Tensor:
    """GGUF has all queries, then all keys, then all values. GPT-NeoX has each head's three together."""
    heads = own.count("attention.head_count")
    _require(tensor.shape[0] % (3 * heads) == 0, tensor, own)
    return views.rows_in_order(tensor, np.arange(tensor.shape[0]).reshape(3, heads, -1).transpose(1, 0, 2).ravel())


def _heads(tensor: Tensor, own: Metadata, each: Callable[[Tensor], Tensor] = lambda head: head) -> Tensor:
    """A matrix for each head, as one."""
    _require(len(tensor.shape) == 3, tensor, own)
    return views.stacked([each(views.entry(tensor, head)) for head in range(tensor.shape[0])])


def _reshaped(tensor: Tensor, *shape: int) -> Tensor:
    return views.of_array(tensor.name, tensor.whole().reshape(shape))


def _key_heads(own: Metadata) -> int:
    if isinstance(own.raw("attention.head_count_kv"), list):
        return max([1, *own.items("attention.head_count_kv", int, None)])
    return own.optional_count("attention.head_count_kv") or own.count("attention.head_count")


def _transposed(tensor: Tensor, own: Metadata) -> Tensor:
    return views.transposed(tensor) if len(tensor.shape) == 2 else tensor


def _value_head_order(tensor: Tensor, own: Metadata, length: int) -> Ints:
    """The order of the value heads. GGUF assigns them to key heads round-robin; Transformers groups them."""
    keys, values = own.count("ssm.group_count"), own.count("ssm.time_step_rank")
    _require(values % keys == 0 and length > 0 and length % values == 0, tensor, own)
    return np.arange(values).reshape(-1, keys).T.ravel()


def _value_rows(tensor: Tensor, own: Metadata, first: int) -> Tensor:
    heads = _value_head_order(tensor, own, tensor.shape[0] - first)
    rows = np.arange(tensor.shape[0])
    rows[first:] = rows[first:].reshape(len(heads), -1)[heads].ravel()
    return views.rows_in_order(tensor, rows)


def _value_columns(tensor: Tensor, own: Metadata) -> Tensor:
    _require(len(tensor.shape) == 2, tensor, own)
    heads = _value_head_order(tensor, own, tensor.shape[1])
    return tensor if np.array_equal(heads, np.sort(heads)) else views.columns_in_order(tensor, heads)


def _part(tensor: Tensor, own: Metadata, tail_key: str, is_tail: bool) -> Tensor:
    """One of two matrices that were fused, the second of which has as many rows as `tail_key` says."""
    rows, cut = np.arange(tensor.shape[0]), tensor.shape[0] - own.count(tail_key)
    _require(cut > 0, tensor, own)
    return views.rows_in_order(tensor, rows[cut:] if is_tail else rows[:cut])


def _logarithm(values: Any) -> Any:
    """By `decimal`, since the last bits of a C library's differ from one machine to the next."""
    context = Context(traps=[])
    return np.vectorize(lambda value: float(context.ln(Decimal(-float(value)))), [np.float32])(values)


_STEPS: dict[str, Callable[[Tensor, Metadata], Tensor]] = {
    "query_pairs": lambda tensor, own: _unpaired(tensor, own, own.count("attention.head_count")),
    "key_pairs": lambda tensor, own: _unpaired(tensor, own, _key_heads(own)),
    "minus_one": lambda tensor, own: views.computed(tensor, lambda values: values - 1, tensor.shape),
    "log_of_negative": lambda tensor, own: views.computed(tensor, _logarithm, tensor.shape),
    "depthwise": lambda tensor, own: views.computed(tensor, np.asarray, (tensor.shape[0], 1, *tensor.shape[1:])),
    "transposed": _transposed,
    "flat": lambda tensor, own: _reshaped(tensor, -1),
    "one_row": lambda tensor, own: _reshaped(tensor, 1, -1),
    "head_by_head": _head_by_head,
    "heads": _heads,
    "transposed_heads": lambda tensor, own: _heads(tensor, own, views.transposed),
    "value_rows": lambda tensor, own: _value_rows(tensor, own, 0),
    "value_rows_after_keys": lambda tensor, own: _value_rows(
        tensor, own, 2 * own.count("ssm.group_count") * own.count("ssm.state_size")
    ),
    "value_columns": _value_columns,
    "before_gate": lambda tensor, own: _part(tensor, own, "ssm.inner_size", is_tail=False),
    "gate": lambda tensor, own: _part(tensor, own, "ssm.inner_size", is_tail=True),
    "before_alpha": lambda tensor, own: _part(tensor, own, "ssm.time_step_rank", is_tail=False),
    "alpha": lambda tensor, own: _part(tensor, own, "ssm.time_step_rank", is_tail=True),
}
