"""task=network: experts in chains, meshes, trees and DAGs. Its checks and paths also serve task=evolve."""

from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError
from typing import Any

from doppler_engine.config.checks import Fields
from doppler_engine.config.paths import MODEL_PATHS
from doppler_engine.config.root import SCORING_SECTIONS, TaskSpec
from doppler_engine.config.schema import find_faults
from doppler_engine.config.tree import from_tree
from doppler_engine.errors import Fault, did_you_mean
from doppler_engine.tasks.network.config import GraphConfig, NetworkConfig
from doppler_engine.tasks.network.topology import final_nodes, levels
from doppler_engine.tasks.outcomes import shared_outcomes


def _repeats(key: str, names: Sequence[str], first: int = 0) -> Iterator[Fault]:
    for index, name in enumerate(names[first:]):
        if name in names[: first + index]:
            yield Fault(f"{key}.{index}.id", f"the id {name} is taken")


def _unknown(key: str, what: str, name: str, known: Sequence[str]) -> Iterator[Fault]:
    if name not in known:
        yield Fault(key, f"there is no {what} {name!r} (known: {', '.join(known)}){did_you_mean(name, known)}")


def _ids(fields: Fields, key: str) -> list[str]:
    return [entry["id"] for entry in fields[key]]


def _mode_has_its_input(fields: Fields) -> Iterator[Fault]:
    if fields["task.mode"] == "score":
        if not isinstance(fields["task.prompts"], str):
            yield Fault("task.prompts", "task.mode=score needs a file of records that have a `context`")
        for key, needed in (("task.samples", 1), ("task.match", None), ("sampling.top_logprobs", 0)):
            if fields[key] != needed:
                yield Fault(key, f"has no effect with task.mode=score; use {'null' if needed is None else needed}")


def _nothing_is_probed(fields: Fields) -> Iterator[Fault]:
    for key in ("diagnostics.probes", "diagnostics.trace", "interventions"):
        if fields[key]:
            yield Fault(key, "cannot follow a network's nodes; look at one expert with task=generate")


def _experts_are_usable(fields: Fields) -> Iterator[Fault]:
    yield from _repeats("task.experts", _ids(fields, "task.experts"))
    for index, expert in enumerate(fields["task.experts"]):
        key, own = f"task.experts.{index}", expert["sampling"]
        if expert["template"] is not None and not any(mark in expert["template"] for mark in ("{prompt}", "{input}")):
            yield Fault(f"{key}.template", "has neither {prompt} nor {input}")
        for name, problem in find_faults(fields["sampling"] | own, "sampling.json"):
            yield Fault(f"{key}.sampling.{name}", problem)
        if "top_logprobs" in own:
            yield Fault(f"{key}.sampling.top_logprobs", "is the same for all experts; set sampling.top_logprobs")
        if "tool_format" in own:
            yield Fault(f"{key}.sampling.tool_format", "has no effect, since a network takes no tools")
        for name in ("max_tokens", "temperature"):
            if own.get(name) == "auto":
                yield Fault(f"{key}.sampling.{name}", "must be a number")


def _ensembles_are_usable(fields: Fields) -> Iterator[Fault]:
    experts = _ids(fields, "task.experts")
    yield from _repeats("task.ensembles", experts + _ids(fields, "task.ensembles"), len(experts))
    for index, ensemble in enumerate(fields["task.ensembles"]):
        key, members, merge, weights = f"task.ensembles.{index}", *map(ensemble.get, ("members", "merge", "weights"))
        for place, member in enumerate(members):
            yield from _unknown(f"{key}.members.{place}", "expert", member, experts)
        if (batch := fields["scheduler.max_batch"]) != "auto" and len(members) > batch:
            yield Fault(f"{key}.members", f"{len(members)} members cannot run together in scheduler.max_batch={batch}")
        if merge in ("max", "agreement"):
            if weights is not None:
                yield Fault(f"{key}.weights", f"merge={merge} takes none; use null")
        elif weights is None or len(weights) != len(members) or not any(weights):
            yield Fault(f"{key}.weights", f"merge={merge} needs one for each of the {len(members)} members, not all 0")
        if (merge == "agreement") != (ensemble["agreement"] is not None):
            yield Fault(f"{key}.agreement", "must be given with merge=agreement, and be null with any other")


def _router_has_vectors(fields: Fields) -> Iterator[Fault]:
    router = fields["task.router"]
    embeddings = {
        f"{group}.{index}.embedding": entry["embedding"]
        for group in ("task.experts", "task.ensembles")
        for index, entry in enumerate(fields[group])
        if entry["embedding"] is not None
    }
    if router and not embeddings:
        yield Fault("task.router", "no expert or ensemble has an `embedding` to route by")
    widths = [len(embedding) for embedding in embeddings.values() if isinstance(embedding, list)]
    for key, embedding in embeddings.items():
        if not router:
            yield Fault(key, "has no effect without task.router; use null")
        elif isinstance(embedding, str) and router["vectors"] == "given":
            yield Fault(key, "is a text, which needs task.router.vectors=hidden")
        elif isinstance(embedding, list) and len(embedding) != widths[0]:
            yield Fault(key, f"has {len(embedding)} numbers, but an earlier one has {widths[0]}")


def _names_are_known(fields: Fields) -> Iterator[Fault]:
    nodes, edges = _ids(fields, "task.network.nodes"), fields["task.network.edges"]
    yield from _repeats("task.network.nodes", nodes)
    pairs = [(edge["parent"], edge["child"]) for edge in edges]
    for index, edge in enumerate(edges):
        for end in ("parent", "child"):
            yield from _unknown(f"task.network.edges.{index}.{end}", "node", edge[end], nodes)
        if pairs[index] in pairs[:index]:
            yield Fault(f"task.network.edges.{index}", "repeats an earlier edge")


def _nodes_have_experts(fields: Fields) -> Iterator[Fault]:
    known = _ids(fields, "task.experts") + _ids(fields, "task.ensembles")
    is_weighted = fields["task.network.combiner"] == "weighted"
    for index, node in enumerate(fields["task.network.nodes"]):
        yield from _unknown(f"task.network.nodes.{index}.expert", "expert or ensemble", node["expert"], known)
        if is_weighted != (node["weight"] is not None):
            yield Fault(f"task.network.nodes.{index}.weight", "must be a number with combiner=weighted, or else null")


def _wiring_suits_topology(fields: Fields) -> Iterator[Fault]:
    network: GraphConfig = from_tree(GraphConfig, fields["task.network"])
    if network.topology in ("chain", "mesh"):
        for name, off in (("edges", "[]"), ("depth", "null"), ("branching", "null")):
            if getattr(network, name):
                yield Fault(f"task.network.{name}", f"has no effect in a {network.topology}; use {off}, or a dag")
    try:
        roots = [name for name, level in levels(network).items() if not level]
    except CycleError as error:
        yield Fault("task.network.edges", f"they form a cycle: {' -> '.join(error.args[1])}")
        return
    if network.topology == "tree":
        if len(roots) > 1:
            yield Fault("task.network.edges", f"a tree has one root, but none leads to {', '.join(roots)}; use a dag")
        for name, parents in Counter(edge.child for edge in network.edges).items():
            if parents > 1:
                yield Fault("task.network.edges", f"{name} has {parents} parents, which needs topology=dag")
    if len(finals := final_nodes(network)) > 1 and not network.combiner:
        yield Fault("task.network.combiner", f"must choose among the outputs of {', '.join(finals)}")


def _temperatures_act(fields: Fields) -> Iterator[Fault]:
    network: GraphConfig = from_tree(GraphConfig, fields["task.network"])
    scoring = final_nodes(network) if fields["task.mode"] == "score" else ()
    for index, node in enumerate(network.nodes):
        if node.id in scoring and node.temperature is not None:
            yield Fault(f"task.network.nodes.{index}.temperature", "has no effect on a node that only scores; use null")


def check_questions(task: Any, open_run: object) -> None:
    from doppler_engine.tasks.network.questions import Questions

    Questions(task)


SECTIONS = (*SCORING_SECTIONS, "sampling")
PATHS = ("prompts", *(f"experts.*.{key}" for key in MODEL_PATHS))
EXPERT_CHECKS = (
    _mode_has_its_input,
    _nothing_is_probed,
    _experts_are_usable,
    _ensembles_are_usable,
    _router_has_vectors,
)
SPEC = TaskSpec(
    config=NetworkConfig,
    schema="task.network.json",
    sections=SECTIONS,
    task=f"{__name__}.task:NetworkTask",
    outcomes=shared_outcomes,
    paths=PATHS,
    checks=(*EXPERT_CHECKS, _names_are_known, _wiring_suits_topology, _nodes_have_experts, _temperatures_act),
    check_input=check_questions,
)
