"""Faults that lie between fields, which a schema cannot see."""

from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from doppler_engine.config.root import TaskSpec
from doppler_engine.config.tree import Tree, get_at
from doppler_engine.errors import Fault

BACKENDS_OF_KERNELS = {"compiled": ("numpy",), "numpy": ("numpy",), "wgsl": ("wgpu", "cuda")}


class _FaultyFieldError(Exception):
    pass


class Fields:
    """A config's values by dotted key. One with a fault ends the check that asks for it; an unknown key is a bug."""

    def __init__(self, tree: Tree, spec: TaskSpec, faults: list[Fault]) -> None:
        self.spec = spec
        self._tree = tree
        # Nothing in a section is validated while it is not known which choice it is.
        self._faulty = [f"{fault.key.removesuffix('.name')}." for fault in faults]

    def __getitem__(self, key: str) -> Any:
        if any(bad.startswith(f"{key}.") or key.startswith(bad) for bad in self._faulty):
            raise _FaultyFieldError
        return get_at(self._tree, key.split("."))


def cross_faults(tree: Tree, spec: TaskSpec, known: list[Fault]) -> list[Fault]:
    """Run each check whose fields are sound, so that one refusal lists all that is wrong."""
    by_section = {
        "arithmetic": (_arithmetic_can_run,),
        "backend": (_tensor_rules_are_usable,),
        "kv_cache": (_pool_holds_a_sequence, _gate_has_its_ratios),
        "kernels": (_kernels_suit_backend, _rules_are_usable),
        "sampling": (_auto_has_a_source,),
        "speculative": (_drafts_are_usable,),
        "diagnostics": (_probes_are_usable,),
        "interventions": (_interventions_can_act,),
        "server": (_open_server_has_a_key, _server_allows_the_config),
    }
    checks = [check for section, own in by_section.items() if section in tree for check in own]
    faults: list[Fault] = []
    for check in (*checks, *[_shard_exists] * ("shard" in tree["task"]), *spec.checks):
        with suppress(_FaultyFieldError):  # what the check found until then stands
            faults += check(Fields(tree, spec, known + faults))
    return faults


def _pool_holds_a_sequence(fields: Fields) -> Iterator[Fault]:
    if fields["kv_cache.name"] == "contiguous" or fields["kv_cache.num_pages"] == "auto":
        return
    pages, size, length = (int(fields[f"kv_cache.{name}"]) for name in ("num_pages", "page_size", "max_seq_len"))
    if pages * size < length:
        yield Fault(
            "kv_cache.num_pages",
            f"{pages} pages of {size} tokens cannot hold one sequence of kv_cache.max_seq_len={length}; "
            f"use at least {-(-length // size)} pages or `auto`, or shorter sequences",
        )


def _kernels_suit_backend(fields: Fields) -> Iterator[Fault]:
    backend, kernels = fields["backend.name"], fields["kernels.name"]
    if "auto" not in (backend, kernels) and backend not in BACKENDS_OF_KERNELS[kernels]:
        yield Fault("kernels.name", f"{kernels} kernels do not run on backend={backend}; use kernels=auto")


def _arithmetic_can_run(fields: Fields) -> Iterator[Fault]:
    if (name := fields["arithmetic.name"]) != "float32" and "kernels" not in fields.spec.sections:
        yield Fault("arithmetic.name", f"{name} has no effect on this task; use arithmetic=float32")
    elif name == "int8" and fields["task.name"] == "train":
        problem = "int8 cannot train, as rounding to 8 bits has no gradient; use arithmetic=float32"
        yield Fault("arithmetic.name", f"{problem}, which trains on quantised weights too")
    elif name == "bfloat16" and (backend := fields["backend.name"]) not in ("auto", "cuda"):
        yield Fault("arithmetic.name", f"bfloat16 needs tensor cores, which backend={backend} lacks; use backend=cuda")


def _rules_are_usable(fields: Fields) -> Iterator[Fault]:
    names = "product", "row_lanes", "row_product", "tiled_product", "int8_product"
    for name in names if fields["kernels.name"] == "wgsl" else ():
        yield from _rule_faults(f"kernels.{name}", fields[f"kernels.{name}"], "thread")


def _tensor_rules_are_usable(fields: Fields) -> Iterator[Fault]:
    for key in ("backend.tensor_product", "backend.int8_tensor_product") if fields["backend.name"] == "cuda" else ():
        yield from _rule_faults(key, fields[key], "warp")


def _rule_faults(key: str, rules: list[Tree], worker: str) -> Iterator[Fault]:
    """`worker` is what takes a part of a rule's tile."""
    if rules and rules[-1]["when"]:
        yield Fault(key, "the last rule must have `when: []`, so that some rule always matches")
    for index, rule in enumerate(rules):
        if not rule["when"] and index < len(rules) - 1:
            yield Fault(f"{key}.{index}.when", "matches everything, so the rules after it would never apply")
        for side in ("tokens", "rows"):
            if (part := f"{worker}_{side}") in rule and rule[side] % rule[part]:
                yield Fault(f"{key}.{index}.{side}", f"must be a multiple of {part}={rule[part]}")


def _auto_has_a_source(fields: Fields) -> Iterator[Fault]:
    for key in ("sampling.max_tokens", "sampling.temperature"):
        if fields[key] == "auto" and not fields.spec.constrains:
            yield Fault(key, "can be auto only with task=structured; give a number")


def _shard_exists(fields: Fields) -> Iterator[Fault]:
    if fields["task.shard"] and fields["task.shard.index"] >= (count := fields["task.shard.count"]):
        yield Fault("task.shard.index", f"must be less than task.shard.count={count}")


def _probes_are_usable(fields: Fields) -> Iterator[Fault]:
    probes = fields["diagnostics.probes"]
    for index, probe in enumerate(probes):
        if any(earlier["id"] == probe["id"] for earlier in probes[:index]):
            yield Fault(f"diagnostics.probes.{index}.id", f"an earlier probe has the id {probe['id']} too")
    listed = (place for probe in probes if isinstance(probe["positions"], list) for place in probe["positions"])
    if (last := max(listed, default=0)) >= (length := fields["kv_cache.max_seq_len"]):
        yield Fault("diagnostics.probes", f"position {last} is past kv_cache.max_seq_len={length}")


def _interventions_can_act(fields: Fields) -> Iterator[Fault]:
    if fields["interventions"] and "kv_cache" not in fields.spec.sections:
        yield Fault("interventions", f"have no effect on task={fields['task.name']}; use []")


def _open_server_has_a_key(fields: Fields) -> Iterator[Fault]:
    if not ip_address(host := fields["server.host"]).is_loopback and fields["server.api_key_file"] is None:
        yield Fault("server.api_key_file", f"is null, but other machines can reach server.host={host}; give a key file")


def _server_allows_the_config(fields: Fields) -> Iterator[Fault]:
    for key, limit in (("task.samples", "server.max_choices"), ("sampling.top_logprobs", "server.max_top_logprobs")):
        if fields[key] > fields[limit]:
            yield Fault(limit, f"must be at least {key}={fields[key]}, which a request gets unless it says otherwise")


def _gate_has_its_ratios(fields: Fields) -> Iterator[Fault]:
    if fields["kv_cache.name"] != "tiered":
        return
    gating = fields["kv_cache.tiering.gating"]
    for name, wanted in (("min_alu_bw_ratio", "a number"), ("alu_bw_ratio", "a number, or `auto` to measure it")):
        if gating["mode"] == "auto" and gating[name] is None:
            yield Fault(f"kv_cache.tiering.gating.{name}", f"mode=auto needs {wanted}")


def _drafts_are_usable(fields: Fields) -> Iterator[Fault]:
    draft = fields["speculative"]
    if draft["name"] == "draft" and draft["tree_draft"] != (draft["max_rejection_retries"] > 0):
        chain = "must be 0 for a chain; or set speculative.tree_draft=true"
        yield Fault(
            "speculative.max_rejection_retries", "must be at least 1 for a tree" if draft["tree_draft"] else chain
        )
    if draft["name"] == "ngram" and draft["min_ngram"] > draft["max_ngram"]:
        yield Fault("speculative.min_ngram", f"must be at most speculative.max_ngram={draft['max_ngram']}")


def no_probes_while_timing(fields: Fields) -> Iterator[Fault]:
    if fields["diagnostics.probes"]:
        yield Fault("diagnostics.probes", f"would spoil the timings of task={fields['task.name']}; use task=generate")
