"""Tiny Llama models as GGUF, written by the gguf package."""

import gguf
import numpy as np

from tests.support import tiny

SETTINGS = tiny.SETTINGS | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_hidden_layers": 1,
    "attention_bias": True,
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


def metadata(settings=SETTINGS):
    symbols = tiny.byte_tokenizer()["model"]["vocab"]
    tokens = [*sorted(symbols, key=symbols.get), *tiny.SPECIAL_TOKENS, "ÿÿ"]
    padding = [f"[PAD{token}]" for token in range(len(tokens), settings["vocab_size"])]
    # The package writes no empty list, so there is one merge, which no text reaches.
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + padding,
        "token_type": [1] * 256 + [3] * 3 + [1] + [5] * len(padding),
        "merges": ["ÿ ÿ"],
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "add_bos_token": True,
    }
    return {
        **{f"llama.{key}": settings[name] for key, name in _KEYS.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }


def paired(name, values):
    """With the rows that RoPE turns together side by side."""
    if not any(part in name for part in ("q_proj", "k_proj")):
        return values
    heads = np.split(values, SETTINGS["num_attention_heads" if "q_proj" in name else "num_key_value_heads"])
    return np.array([row for head in heads for pair in zip(*np.split(head, 2), strict=True) for row in pair])


def write(path, tensors=None, changes=None, architecture="llama", **options):
    """A tensor is an array, or its blocks and their type. A change to None removes a key."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata() | (changes or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, SETTINGS["num_hidden_layers"])
    for name, tensor in (tensors or tiny.random_tensors(SETTINGS)).items():
        data, dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, paired(name, data), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
