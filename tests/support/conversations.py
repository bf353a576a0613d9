"""Short ways to write conversations and chat templates."""

CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}


def conversation(*turns):
    """Each turn is ROLE:CONTENT."""
    return [dict(zip(("role", "content"), turn.split(":", 1), strict=True)) for turn in turns]


def template(body="m.content", only="true", opening="", end="</s>"):
    """`body` is an expression of the message `m`, and `only` a condition on it."""
    turn = "{{ m.role }}:{{ " + body + " }}" + end
    prompt = "{{ " + repr(f"assistant:{opening}") + " * add_generation_prompt }}"
    return "{% for m in messages if " + only + " %}" + turn + "{% endfor %}" + prompt
