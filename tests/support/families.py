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
_GRANITE = {
    **_SIZES,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_GEMMA4 = {
    **_SIZES,
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 6.0,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_MINISTRAL3 = {
    **_SIZES,
    "model_type": "ministral3",
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_parameters": _YARN | {"rope_theta": 300.0, "llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_DEEPSEEK = {
    **_SIZES,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 21,
    "num_experts_per_tok": 3,
}
_MAMBA = {"model_type": "granitemoehybrid", "shared_intermediate_size": 37, "mamba_n_heads": 8, "mamba_d_state": 8}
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
    "granitemoe": {**_GRANITE, "model_type": "granitemoe"},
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
    "gpt_neox": {
        **_TOKENS,
        "model_type": "gpt_neox",
        "num_hidden_layers": 2,
        "hidden_size": 48,
        "intermediate_size": 61,
        "num_attention_heads": 3,
    },
    "olmo2": {**_SIZES, "model_type": "olmo2"},
    "olmo3": {
        **_SIZES,
        "model_type": "olmo3",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
        "max_position_embeddings": 256,
        "rope_scaling": _YARN,
    },
    "olmoe": {**_SIZES, "model_type": "olmoe", "num_experts": 5, "num_experts_per_tok": 3},
    "phi3": {
        **_SIZES,
        "model_type": "phi3",
        "pad_token_id": None,
        "hidden_size": 64,
        "partial_rotary_factor": 0.5,
        "sliding_window": WINDOW,
        "original_max_position_embeddings": 256,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.2, 1.5, 2.0],
            "long_factor": [1.5, 3.0, 9.0, 16.0],
        },
    },
    "smollm3": {
        **_SIZES,
        "model_type": "smollm3",
        "pad_token_id": None,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "granite": {**_GRANITE, "model_type": "granite", "mlp_bias": True},
    "ministral": {
        **_SIZES,
        "model_type": "ministral",
        "head_dim": 16,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": WINDOW,
    },
    "ministral3": _MINISTRAL3,
    "mistral3_multimodal": {
        "model_type": "mistral3",
        "text_config": {**_SIZES, "model_type": "mistral", "sliding_window": None},
        "tie_word_embeddings": False,
        "vision_config": {
            **_VISION,
            "model_type": "pixtral",
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 4,
            "patch_size": 2,
        },
    },
    "gemma4": _GEMMA4,
    "gemma4_moe": {
        **_GEMMA4,
        "num_hidden_layers": 2,
        "layer_types": None,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 21,
    },
    "gemma4_multimodal": {
        "model_type": "gemma4",
        "text_config": _GEMMA4,
        "vision_config": {
            **_VISION,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
    },
    "qwen3_5_moe": {
        **{key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"},
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
        "shared_expert_intermediate_size": 27,
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        "q_lora_rank": 14,
        "attention_bias": True,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "max_position_embeddings": 256,
        "rope_scaling": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.2},
    },
    "moonlight": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "rope_interleave": False,
        "rms_norm_eps": 1e-2,
        "n_routed_experts": 5,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
    },
    "granitemoehybrid": {
        **_GRANITE,
        **_MAMBA,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 4,
        "mamba_proj_bias": True,
    },
    "granite4_dense": {
        **_GRANITE,
        **_MAMBA,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    },
}
# These differ from another only in their names.
WRAPPED = tuple(name for name in FAMILIES if name.endswith("_multimodal"))
DISTINCT = [name for name in FAMILIES if name not in WRAPPED]
# Between them, these have every block. The default test command checks the others on one set of kernels only.
VARIED = ("gemma2", "gpt2", "gpt_oss", "lfm2", "qwen3_5", "gpt_neox", "gemma4", "deepseek_v3", "granitemoehybrid")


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
    if name.endswith(("scale", "layer_scalar")):
        return 1 + values / 3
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
