"""Tiny Llama checkpoints in Transformers' layout, rebuilt from a seed."""

import json
from pathlib import Path

import numpy as np

import doppler_engine as de
from doppler_engine.engine.capacity import CoreOptions, Sizes, capacity_of
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.loading.resolve import resolve

SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>"]
BOS, EOS, TURN = 256, 257, 258
# The head is wider than the tokenizer, and odd.
VOCABULARY = 277
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
SETTINGS = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied_f16_sharded": {"dtype": "F16", "shards": 3, "tie_word_embeddings": True},
    "biased_f32": {"dtype": "F32", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6, "head_dim": 16},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "yarn": {"rope_scaling": _YARN},
    "yarn_untruncated": {
        "rope_parameters": {
            **_YARN,
            "rope_theta": 900.0,
            "truncate": False,
            "beta_fast": 4.0,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
        }
    },
}


def overrides(folder):
    """Small sizes on NumPy, for any task."""
    small = ["kv_cache.max_seq_len=256", "scheduler.max_batch=12", "scheduler.prefill_chunk=64"]
    return [f"model.source='{folder}'", "backend=numpy", *small]


def config(folder, *changes):
    return de.load_config(None, [*overrides(folder), "task.chat=false", "sampling.max_tokens=12", *changes])


def score_config(folder, *changes):
    scoring = ["task=score", "task.window=256", "task.stride=100", "kv_cache.dtype=f32"]
    return de.load_config(None, [*overrides(folder), *scoring, *changes])


def write_merging_tokenizer():
    """The override for a tokenizer in which " b" and "cd" are one token each."""
    merging = byte_tokenizer()
    merging["model"]["vocab"] |= {"<s>": BOS, "</s>": EOS, "<|turn|>": TURN, "Ġb": 260, "cd": 261}
    merging["model"]["merges"] = [["Ġ", "b"], ["c", "d"]]
    write_json(path := Path("merging.json").absolute(), merging)
    return f"model.tokenizer={path}"


def write_records(records):
    """Writes prompts.jsonl, and returns the override that reads it."""
    Path("prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "task.prompts=prompts.jsonl"


def resolved(config):
    return resolve(config, ModelCache(), Decisions())


def capacity(model):
    """With the sizes that the config fixes, and otherwise those of version 1's stock config."""
    cache, scheduler = model.config.kv_cache, model.config.scheduler
    stated = scheduler.max_batch, scheduler.prefill_chunk, getattr(cache, "num_pages", scheduler.max_batch)
    sizes = (usual if own == "auto" else own for own, usual in zip(stated, (32, 512, 1024), strict=True))
    return capacity_of(model, CoreOptions.of(model), Sizes(*sizes, cache.max_seq_len))


def generate(config, prompts):
    with de.Engine(config) as engine:
        return engine.generate(prompts)


def uniform(seed, *shape):
    """In [-1, 1), from raw bits, which every NumPy release gives alike."""
    return (np.random.PCG64(seed).random_raw(shape) / 2.0**63 - 1).astype(np.float32)


def token_prompt(length, seed=0):
    return {"token_ids": (np.random.PCG64([seed, length]).random_raw(length) % np.uint64(256)).tolist()}


def random_tensors(settings):
    hidden, ffn, heads = settings["hidden_size"], settings["intermediate_size"], settings["num_attention_heads"]
    head_dim = settings.get("head_dim", hidden // heads)
    kv = settings["num_key_value_heads"] * head_dim
    shapes = {"model.embed_tokens.weight": (settings["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not settings["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (settings["vocab_size"], hidden)
    projections = {
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }
    for layer in range(settings["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{name}.weight"] = (hidden,)
        for name, shape in projections.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if settings.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        values = uniform(seed, *shape)
        tensors[name] = 1 + values / 2 if "norm" in name else values * np.float32(2.5 / shape[-1] ** 0.5)
    return tensors


def stored_as(values, dtype):
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    return values.astype({"F16": "<f2", "F32": "<f4", "I32": "<i4", "U8": "u1"}[dtype])


def write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        own_dtype = "U8" if values.dtype == np.uint8 else dtype
        raw = stored_as(values, own_dtype).tobytes()
        header[name] = {"dtype": own_dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def byte_tokenizer():
    """Token n is byte n. Like Llama 3's, it puts a start token before raw text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    symbols = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    with_start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": BOS + index, "content": token, **flags} for index, token in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": with_start,
            "pair": [*with_start, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": symbols, "merges": []},
    }


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def write_small_files(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", {"eos_token_id": EOS})
    write_json(folder / "tokenizer.json", byte_tokenizer())
    write_json(
        folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    )


def write_checkpoint(folder, dtype="BF16", shards=1, edit=None, **changes):
    """`changes` go into config.json, and `edit` may alter the tensors before they are written."""
    write_small_files(folder, settings := SETTINGS | changes)
    tensors = random_tensors(settings)
    if edit:
        edit(tensors)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in files if files[name] == file}, dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder
