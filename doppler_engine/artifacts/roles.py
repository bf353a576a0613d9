"""What a tensor is for, told from its name in Transformers or in GGUF. The roles and groups are those of RDRR."""

import re
from typing import Literal

Role = Literal["embedding", "lm_head", "matmul", "norm", "router", "expert", "other"]

# The first that matches wins.
_ROLES: tuple[tuple[str, Role], ...] = (
    (r"norm|\bln_", "norm"),
    (r"\b(router|ffn_gate_inp|(mlp|block_sparse_moe)\.gate)\.", "router"),
    (r"(bias|_scales)$|conv1d|conv\.conv\.|\b(wpe|position_embd)\.", "other"),
    (r"\b(embed_tokens|wte|token_embd)\.weight$", "embedding"),
    (r"(\blm_head|^output)\.weight$", "lm_head"),
    (r"\bexperts\.|_exps\.|block_sparse_moe\.", "expert"),
    (r"\.weight$", "matmul"),
)


def role_of(name: str) -> Role:
    return next((role for pattern, role in _ROLES if re.search(pattern, name)), "other")


def group_of(name: str) -> str:
    role = role_of(name)
    if not (layer := re.search(r"\b(?:layers|blk|h)\.(\d+)\.", name)):
        return "embed" if role == "embedding" else "head" if role in ("lm_head", "norm") else "other"
    expert = re.search(r"\bexperts\.(\d+)\.", name)
    return f"layer.{layer[1]}" + (f".expert.{expert[1]}" if expert else ".shared" if role == "router" else "")


def is_transposed(name: str, model_type: str) -> bool:
    """Whether it is stored as [input, output]."""
    patterns = {"gpt2": r"\.c_(attn|proj|fc)\.weight$", "gpt_oss": r"\.experts\.\w+_proj$"}
    return model_type in patterns and bool(re.search(patterns[model_type], name))
