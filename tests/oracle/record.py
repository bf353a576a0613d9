"""Records reference.json from Transformers in float32: python -m tests.oracle.record"""

import json
import tempfile
from pathlib import Path

from tests.support import tiny

REFERENCE = Path(__file__).with_name("reference.json")
# Longer than a page, a prefill chunk, a tile and a split of the keys.
PROMPT_LENGTHS = (1, 17, 150)
NEW_TOKENS = 10
CONVERSATION = [
    {"role": "system", "content": "Be <b>brief</b> & don't say 'é'."},
    {"role": "user", "content": "Weather in 東京?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "weather", "arguments": {"z": "<東京's>", "a": 1}}}],
    },
    {"role": "stop", "content": "never shown"},
]
TEMPLATES = {
    "plain": tiny.CHAT_TEMPLATE,
    "controls": """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'stop' %}{% break %}
    {% elif message.role == 'nobody' %}{{ raise_exception('who?') }}{% endif %}
    {% generation %}
{{ message.content }}{% for call in message.tool_calls or [] %}{{ call.function | tojson }}
{{ call.function.arguments | tojson(indent=1) }}{% endfor %}
    {% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}<|turn|>{% endif %}
""",
}


def load_model(source, auto_class=None, **options):
    import torch
    from transformers import AutoModelForCausalLM

    load = (auto_class or AutoModelForCausalLM).from_pretrained
    return load(source, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **options)


def load_tokenizer(source):
    # AutoTokenizer rebuilds some tokenizers from their class, and loses parts of tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source)


def greedy(model, prompt, count):
    """Without a cache or `generate`, so that no hidden default takes part."""
    import torch

    token_ids, logprobs = [], []
    with torch.no_grad():
        for _ in range(count):
            row = model(torch.tensor([prompt + token_ids], device=model.device)).logits[0, -1].log_softmax(-1)
            token_ids.append(int(row.argmax()))
            logprobs.append(round(float(row.max()), 6))
    return {"token_ids": token_ids, "logprobs": logprobs}


def record(folder):
    models = {}
    for name, variant in tiny.VARIANTS.items():
        model = load_model(tiny.write_checkpoint(folder / name, **variant))
        models[name] = [greedy(model, tiny.token_prompt(length)["token_ids"], NEW_TOKENS) for length in PROMPT_LENGTHS]
    tokenizer, chats = load_tokenizer(folder / "plain"), {}
    for name, template in TEMPLATES.items():
        options = {"chat_template": template, "add_generation_prompt": True}
        chats[name] = {
            "text": tokenizer.apply_chat_template(CONVERSATION, tokenize=False, **options),
            "token_ids": tokenizer.apply_chat_template(CONVERSATION, **options)["input_ids"],
        }
    return {"models": models, "chats": chats}


def read_reference():
    return json.loads(REFERENCE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        recorded = record(Path(scratch))
    sections = [
        f' "{section}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in entries.items())
        + "\n }"
        for section, entries in recorded.items()
    ]
    REFERENCE.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")
