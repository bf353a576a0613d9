"""`model.quantize=q4_k_m`: the format that llama.cpp's Q4_K_M gives each matrix."""

import re

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.manifest import role_of
from doppler_engine.artifacts.tensor import BLOCKS, Format

_LAYER = re.compile(r"(.*?\b(?:layers|h)\.)(\d+)\.")
# A fused matrix counts as the values that it holds.
_VALUES = re.compile(r"\.(v_proj|qkv_proj|c_attn|query_key_value|in_proj_qkv|kv_b_proj)\.")
_DOWN = re.compile(r"\.(down_proj|w2|mlp\.c_proj|dense_4h_to_h|output_linear)(\.|_blocks$|$)")
# For rows that are no whole blocks. llama.cpp has Q5_1 in place of Q5_K, which no kernel of ours reads.
_NARROW: dict[Format, Format] = {"q4_k": "q5_0", "q5_k": "q8_0", "q6_k": "q8_0", "q8_0": "q8_0"}


class FormatMix:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.json("config.json")
        settings, names = config | (config.get("text_config") or {}), checkpoint.tensor_names()
        self._depth: int = settings.get("num_hidden_layers") or settings.get("n_layer") or 1
        self._values = [found for name in names if _VALUES.search(name) and (found := _LAYER.match(name))]
        has_head = not names or any(role_of(name) == "lm_head" for name in names)
        self._is_tied = settings.get("tie_word_embeddings") or not has_head
        self._has_8_experts = (settings.get("num_local_experts") or settings.get("num_experts")) == 8
        self._is_70b = self._depth == 80 and settings.get("num_key_value_heads") != settings.get("num_attention_heads")

    def format(self, name: str, columns: int) -> Format:
        format = self._preferred(name)
        return _NARROW[format] if columns % BLOCKS[format].values else format

    def _preferred(self, name: str) -> Format:
        if (role := role_of(name)) == "lm_head" or (role == "embedding" and self._is_tied):
            return "q6_k"
        if not (place := _LAYER.match(name)):
            return "q4_k"
        layer = int(place[2])
        # Beside eight experts, attention is small.
        if self._has_8_experts and (_VALUES.search(name) or ".k_proj." in name):
            return "q8_0"
        if self._has_8_experts and ".o_proj." in name:
            return "q5_k"
        if _VALUES.search(name):
            # Only the layers that have values count. Random weights list no tensors.
            layers = sorted({int(other[2]) for other in self._values if other[1] == place[1]}) or range(self._depth)
            return "q6_k" if _gets_more_bits(layers.index(layer), len(layers)) else "q5_k" if self._is_70b else "q4_k"
        return "q6_k" if _DOWN.search(name) and _gets_more_bits(layer, self._depth) else "q4_k"


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
