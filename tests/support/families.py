"""A tiny checkpoint of each family, rebuilt from a seed. Transformers chose the tensors' names and shapes.

Each config.json says as little as it can, so the values that we take for absent settings are tested too.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np

from tests.support import tiny

RECORDED = Path(__file__).parents[1] / "oracle" / "families.json"
WINDOW = 20
_TOKENS = {"vocab_size": tiny.VOCABULARY, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_SIZES = {
    **_TOKENS,
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 61,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_GEMMA = {**_SIZES, "head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 9}
_GEMMA3 = {
    **_GEMMA,
    "model_type": "gemma3_text",
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GPT_OSS = {
    **_SIZES,
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": WINDOW,
    "num_local_experts": 5,
    "swiglu_limit": 1.5,
}
_QWEN3_5 = {
    **_SIZES,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 12,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 10,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8}
FAMILIES = {
    "mistral": {**_SIZES, "model_type": "mistral", "sliding_window": WINDOW},
    "ernie4_5": {**_SIZES, "model_type": "ernie4_5", "head_dim": 16, "use_bias": True},
    "qwen2": {
        **_SIZES,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": {**_SIZES, "model_type": "qwen3", "head_dim": 16, "attention_bias": True, "sliding_window": WINDOW},
    "gemma2": {**_GEMMA, "model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3": _GEMMA3,
    "gemma3_multimodal": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": {
            **_VISION,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 4,
            "patch_size": 2,
        },
        "mm_tokens_per_image": 1,
    },
    "gpt2": {
        **_TOKENS,
        "model_type": "gpt2",
        "n_layer": 2,
        "n_embd": 36,
        "n_head": 3,
        "n_positions": 256,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "mixtral": {**_SIZES, "model_type": "mixtral", "num_local_experts": 3},
    "qwen3_moe": {
        **_SIZES,
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 21,
        "mlp_only_layers": [1],
    },
    "granitemoe": {
        **_SIZES,
        "model_type": "granitemoe",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "gpt_oss": _GPT_OSS,
    "gpt_oss_mxfp4": {
        **_GPT_OSS,
        "hidden_size": 64,
        "intermediate_size": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "lfm2": {
        **_SIZES,
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "conv_bias": True,
        "block_ff_dim": 70,
        "block_ffn_dim_multiplier": 1.1,
        "block_multiple_of": 12,
    },
    "qwen3_5": _QWEN3_5,
    "qwen3_5_multimodal": {
        "model_type": "qwen3_5",
        "text_config": _QWEN3_5 | {"tie_word_embeddings": True},
        "tie_word_embeddings": True,
        "vision_config": {
            **_VISION,
            "depth": 1,
            "num_heads": 1,
            "out_hidden_size": 48,
            "patch_size": 2,
            "num_position_embeddings": 4,
        },
    },
}
# These differ from another only in their names.
WRAPPED = ("gemma3_multimodal", "qwen3_5_multimodal")
DISTINCT = [name for name in FAMILIES if name not in WRAPPED]


@functools.cache
def recorded():
    return json.loads(RECORDED.read_text(encoding="utf-8"))


def seeded_tensor(name, shape):
    """No weight, gain or bias is 0 or 1, so a dropped term shows."""
    values = tiny.uniform(zlib.crc32(name.encode()), *shape)
    if name.endswith("_blocks"):
        return (values * 128 + 128).astype(np.uint8)
    if name.endswith("_scales"):
        return (values * 1.5 + 123.5).astype(np.uint8)
    if name.endswith(("A_log", "dt_bias")):
        return values * 2 - 1
    if len(shape) == 1:
        return 1 + values / 3 if name.endswith(".weight") else values * (3 if name.endswith("sinks") else 0.5)
    return values * np.float32(2 / shape[-1] ** 0.5)


def write_family(folder, name, shapes=None, edit=None):
    tiny.write_small_files(folder, FAMILIES[name])
    shapes = shapes or recorded()[name]["shapes"]
    tensors = {tensor: seeded_tensor(tensor, shape) for tensor, shape in shapes.items()}
    if edit:
        edit(tensors)
    tiny.write_safetensors(folder / "model.safetensors", tensors, "BF16")
    return folder
