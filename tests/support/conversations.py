"""Short ways to write conversations and chat templates."""

from pathlib import Path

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
