import json
from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import tiny

ROWS = [{"q": f"What is {n} + 1?", "a": n + 1, "kind": "odd" if n % 2 else "even"} for n in range(6)]


@pytest.fixture
def evaluation(checkpoints):
    """A config for the tiny checkpoint, from rows and the keys of `task`. With `rows=None`, it writes no file."""

    def evaluation(*overrides, rows=ROWS, **task):
        if rows is not None:
            Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        stock = {"prompt": "Q: {{ q }}\nA:", "target": "{{ a }}"}
        task = stock | task | {"data": {"source": "rows.jsonl"} | task.get("data", {})}
        file = {"defaults": ["base", {"task": "evaluate"}], "task": task}
        file |= {} if task.get("choices") else {"sampling": {"max_tokens": 4}}
        return de.load_config(file, [*tiny.overrides(checkpoints("plain")), *overrides])

    return evaluation
