"""Configs of task=network and task=evolve on tiny checkpoints, from the few fields in which they differ."""

import functools
import json
import tempfile
from pathlib import Path

import doppler_engine as de
from doppler_engine.config.load import stored_config
from doppler_engine.config.tree import to_tree
from doppler_engine.tasks.registry import TASKS
from tests.support import runs, tiny


def expert(name, **fields):
    off = {"model": None, "adapters": [], "system": None, "template": None, "sampling": {}, "embedding": None}
    return {"id": name, **off, **fields}


def adapted(name, source, scale=1.0, **fields):
    return expert(name, adapters=[{"source": str(source), "scale": scale}], **fields)


def model(folder):
    stock = {"revision": "auto", "quantize": None, "verify": True, "tokenizer": None, "chat_template": None}
    return {"source": str(folder), **stock, "rope_factors": "short", "ignore_settings": []}


def ensemble(name, members, merge="weighted", **fields):
    weights = None if merge in ("max", "agreement") else [1.0] * len(members)
    agreement = {"top_k": 3, "min_agreement": 0.0} if merge == "agreement" else None
    own = {"weights": weights, "temperature": 1.0, "agreement": agreement, "embedding": None}
    return {"id": name, "members": list(members), "merge": merge, **own, **fields}


def node(name, expert=None, **fields):
    return {"id": name, "expert": expert or name, "temperature": None, "weight": None, **fields}


def network(topology, nodes, edges=(), **fields):
    """A node may be just the name of its expert. An edge is two names, and perhaps a weight."""
    return {
        "topology": topology,
        "nodes": [node(each) if isinstance(each, str) else each for each in nodes],
        "edges": [dict(zip(("parent", "child", "weight"), (*edge, 1.0), strict=False)) for edge in edges],
        **{"depth": None, "branching": None, "combiner": None} | fields,
    }


def lone(name):
    return network("chain", [name])


@functools.cache
def _stock(folder, name, overrides):
    needed = ["task.prompts=[a]"] if name == "evolve" else []
    own = ["task.window=256", "task.stride=100"] if name == "score" else ["task.chat=false", "sampling.max_tokens=6"]
    return de.load_config(None, [f"task={name}", *tiny.overrides(folder), *own, *needed, *overrides])


def config(folder, name, records, *overrides, **task):
    tree = to_tree(_stock(folder, name, overrides))
    path = Path(tempfile.mkdtemp(dir=Path.cwd())) / "records.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    tree["task"] |= {"prompts": str(path), **task}
    return stored_config(TASKS, tree)


def outcome(config):
    """The lines and metrics of a run, without its folder."""
    with runs.loaded(config) as task:
        lines = [event for event in task.run(range(task.sample_count), None) if not isinstance(event, str)]
        return lines, task.metrics(lines)


def without_trace(line):
    return {name: value for name, value in vars(line).items() if name not in ("node", "nodes")}


def traces(line):
    return {trace["node"]: trace for trace in line.nodes}
