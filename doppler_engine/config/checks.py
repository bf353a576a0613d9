"""Faults that lie between fields, which a schema cannot see."""

from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address

from doppler_engine.config.fields import Fields, UnusableError
from doppler_engine.config.tree import Tree
from doppler_engine.errors import Fault
from doppler_engine.tasks.energy.checks import ENERGY_CHECKS
from doppler_engine.tasks.network.checks import NETWORK_CHECKS

BACKEND_OF_KERNELS = {"compiled": "numpy", "numpy": "numpy", "wgsl": "wgpu"}


def cross_faults(tree: Tree, known: list[Fault]) -> list[Fault]:
    """Run each check whose fields are sound, so that one refusal lists all that is wrong."""
    faults: list[Fault] = []
    for check in (
        *ENERGY_CHECKS,
        _pool_holds_a_sequence,
        _kernels_suit_backend,
        _rules_are_usable,
        _auto_has_a_source,
        _one_form_decides_the_end,
        _reasoning_leaves_room,
        _bench_fits,
        _tuning_fits,
        _windows_fit,
        _shard_exists,
        _gate_has_its_ratios,
        _tree_has_siblings,
        _ngrams_exist,
        _probes_are_usable,
        _open_server_has_a_key,
        _server_allows_the_config,
        *NETWORK_CHECKS,
    ):
        with suppress(UnusableError):  # what the check found until then stands
            faults += check(Fields(tree, known + faults))
    return faults


def _pool_holds_a_sequence(fields: Fields) -> Iterator[Fault]:
    pages, size, length = (int(fields[f"kv_cache.{name}"]) for name in ("num_pages", "page_size", "max_seq_len"))
    if pages * size < length:
        yield Fault(
            "kv_cache.num_pages",
            f"{pages} pages of {size} tokens cannot hold one sequence of kv_cache.max_seq_len={length}; "
            f"use at least {-(-length // size)} pages, or shorter sequences",
        )


def _kernels_suit_backend(fields: Fields) -> Iterator[Fault]:
    backend, kernels = fields["backend.name"], fields["kernels.name"]
    if "auto" not in (backend, kernels) and backend != BACKEND_OF_KERNELS[kernels]:
        yield Fault("kernels.name", f"{kernels} kernels do not run on backend={backend}; use kernels=auto")
    if kernels == "compiled" and fields["task.name"] == "train":
        yield Fault("kernels.name", "compiled kernels cannot train; use kernels=auto")


def _rules_are_usable(fields: Fields) -> Iterator[Fault]:
    for name in ("row_lanes", "row_product", "tiled_product"):
        rules = fields[f"kernels.{name}"]
        if rules[-1]["when"]:
            yield Fault(f"kernels.{name}", "the last rule must have `when: []`, so that some rule always matches")
        for index, rule in enumerate(rules):
            key = f"kernels.{name}.{index}"
            if not rule["when"] and index < len(rules) - 1:
                yield Fault(f"{key}.when", "matches everything, so the rules after it would never apply")
            if rule.get("variant") == "subgroup" and "subgroup" not in fields["kernels.requires"]:
                yield Fault(f"{key}.variant", "needs `subgroup` in kernels.requires")
            for side in ("tokens", "rows") if name == "tiled_product" else ():
                if rule[side] % rule[f"thread_{side}"]:
                    yield Fault(f"{key}.{side}", f"must be a multiple of thread_{side}={rule[f'thread_{side}']}")


def _auto_has_a_source(fields: Fields) -> Iterator[Fault]:
    for key in ("sampling.max_tokens", "sampling.temperature"):
        if fields[key] == "auto" and fields["task.name"] != "structured":
            yield Fault(key, "can be auto only with task=structured; give a number")


def _one_form_decides_the_end(fields: Fields) -> Iterator[Fault]:
    given = [key for key in ("task.schema", "task.regex", "task.choices") if fields[key] is not None]
    if not given:
        yield Fault("task.schema", "is null, as are task.regex and task.choices; give one of the three")
    yield from (Fault(key, f"cannot go with {given[0]}; set one of them to null") for key in given[1:])
    if fields["sampling.stop"]:
        yield Fault("sampling.stop", "must be [] with task=structured: a stop text would end an output half-way")


def _reasoning_leaves_room(fields: Fields) -> Iterator[Fault]:
    reasoning, total = fields["task.reasoning.max_tokens"], fields["sampling.max_tokens"]
    if reasoning is not None and total != "auto" and reasoning >= total:
        yield Fault("task.reasoning.max_tokens", f"leaves none of sampling.max_tokens={total} for the answer")


def _bench_fits(fields: Fields) -> Iterator[Fault]:
    if fields["task.name"] != "bench":
        return
    prompt, generated = fields["task.prompt_tokens"], fields["sampling.max_tokens"]
    if generated < 2:
        yield Fault("sampling.max_tokens", "task=bench needs at least 2: the first token comes from the prefill")
    if prompt + generated > (length := fields["kv_cache.max_seq_len"]):
        yield Fault(
            "task.prompt_tokens", f"{prompt} plus sampling.max_tokens={generated} exceeds kv_cache.max_seq_len={length}"
        )
    if (sequences := fields["task.sequences"]) > (batch := fields["scheduler.max_batch"]):
        yield Fault("task.sequences", f"{sequences} sequences cannot run together with scheduler.max_batch={batch}")
    if sequences * -(-(prompt + generated) // fields["kv_cache.page_size"]) > (pages := fields["kv_cache.num_pages"]):
        yield Fault("task.sequences", f"{sequences} such sequences cannot run together in kv_cache.num_pages={pages}")


def _tuning_fits(fields: Fields) -> Iterator[Fault]:
    length, generated = fields["task.context"] + fields["sampling.max_tokens"], fields["sampling.max_tokens"]
    for key, most, limit in (
        ("task.prompt_tokens", max(fields["task.prompt_tokens"]), "scheduler.prefill_chunk"),
        ("task.prompt_tokens", max(fields["task.prompt_tokens"]) + 1, "kv_cache.max_seq_len"),
        ("task.sequences", max(fields["task.sequences"]), "scheduler.max_batch"),
        ("task.context", length, "kv_cache.max_seq_len"),
    ):
        if most > fields[limit]:
            yield Fault(key, f"needs {limit} to be at least {most}")
    if generated < 2:
        yield Fault("sampling.max_tokens", "task=tune needs at least 2: the first token comes from the prefill")
    if fields["diagnostics.trace"] is None:
        yield Fault("diagnostics.trace", "task=tune reads its times from the trace; use diagnostics=trace")
    if bool(fields["task.wgsl.row_lanes"]) != bool(fields["task.wgsl.row_product"]):
        yield Fault("task.wgsl.row_lanes", "is tried with task.wgsl.row_product, so both must be empty, or neither")


def _windows_fit(fields: Fields) -> Iterator[Fault]:
    window, stride = fields["task.window"], fields["task.stride"]
    if stride >= window:
        yield Fault("task.stride", f"must be less than task.window={window}, to leave a token of context")
    if window > (length := fields["kv_cache.max_seq_len"]):
        yield Fault("task.window", f"{window} exceeds kv_cache.max_seq_len={length}")


def _shard_exists(fields: Fields) -> Iterator[Fault]:
    if fields["task.shard.index"] >= (count := fields["task.shard.count"]):
        yield Fault("task.shard.index", f"must be less than task.shard.count={count}")


def _probes_are_usable(fields: Fields) -> Iterator[Fault]:
    probes = fields["diagnostics.probes"]
    for index, probe in enumerate(probes):
        if any(earlier["id"] == probe["id"] for earlier in probes[:index]):
            yield Fault(f"diagnostics.probes.{index}.id", f"an earlier probe has the id {probe['id']} too")
    if probes and (task := fields["task.name"]) in ("bench", "tune"):
        yield Fault("diagnostics.probes", f"would spoil the timings of task={task}; use task=generate")
    if (last := max((place for probe in probes for place in probe["positions"] or ()), default=0)) >= (
        length := fields["kv_cache.max_seq_len"]
    ):
        yield Fault("diagnostics.probes", f"position {last} is past kv_cache.max_seq_len={length}")


def _open_server_has_a_key(fields: Fields) -> Iterator[Fault]:
    if not ip_address(host := fields["server.host"]).is_loopback and fields["server.api_key_file"] is None:
        yield Fault("server.api_key_file", f"is null, but other machines can reach server.host={host}; give a key file")


def _server_allows_the_config(fields: Fields) -> Iterator[Fault]:
    for key, limit in (("task.samples", "server.max_choices"), ("sampling.top_logprobs", "server.max_top_logprobs")):
        if fields[key] > fields[limit]:
            yield Fault(limit, f"must be at least {key}={fields[key]}, which a request gets unless it says otherwise")


def _gate_has_its_ratios(fields: Fields) -> Iterator[Fault]:
    gating = fields["kv_cache.tiering.gating"]
    for name, wanted in (("min_alu_bw_ratio", "a number"), ("alu_bw_ratio", "a number, or `auto` to measure it")):
        if gating["mode"] == "auto" and gating[name] is None:
            yield Fault(f"kv_cache.tiering.gating.{name}", f"mode=auto needs {wanted}")


def _tree_has_siblings(fields: Fields) -> Iterator[Fault]:
    if (is_tree := fields["speculative.tree_draft"]) != (fields["speculative.max_rejection_retries"] > 0):
        problem = (
            "must be at least 1 for a tree" if is_tree else "must be 0 for a chain; or set speculative.tree_draft=true"
        )
        yield Fault("speculative.max_rejection_retries", problem)


def _ngrams_exist(fields: Fields) -> Iterator[Fault]:
    if fields["speculative.min_ngram"] > (longest := fields["speculative.max_ngram"]):
        yield Fault("speculative.min_ngram", f"must be at most speculative.max_ngram={longest}")
