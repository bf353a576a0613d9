"""Short ways to write conversations and chat templates."""

from functools import cache
from pathlib import Path

from tests.support.artifacts import folder_from

CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}


def conversation(*turns):
    """Each turn is ROLE:CONTENT."""
    return [dict(zip(("role", "content"), turn.split(":", 1), strict=True)) for turn in turns]


def template(body="m.content", only="true", opening="", end="</s>"):
    """`body` is an expression of the message `m`, and `only` a condition on it."""
    turn = "{{ m.role }}:{{ " + body + " }}" + end
    prompt = "{{ " + repr(f"assistant:{opening}") + " * add_generation_prompt }}"
    return "{% for m in messages if " + only + " %}" + turn + "{% endfor %}" + prompt


def thinking(limit=3, opening="<think>"):
    """Overrides for a model that only writes `a`, after a prompt that opens a thought."""
    Path("thinking.jinja").write_text(template(opening=opening))
    return (
        "model.chat_template=thinking.jinja",
        "sampling.logit_bias={97:100}",
        f"sampling.max_reasoning_tokens={limit}",
    )


@cache
def real_templates():
    """The different ones that llama.cpp and TRL ship, by name."""
    folders = (folder_from("LLAMA_CPP_SOURCE") / "models" / "templates", folder_from("TRL_SOURCE") / "chat_templates")
    files = (file for folder in folders for file in sorted(folder.glob("*.jinja")))
    names = {file.read_text(encoding="utf-8"): file.stem for file in reversed(list(files))}
    return {name: source for source, name in names.items()}
