"""The logit lens: the model's last norm and head, applied to the residual stream of an earlier layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.interface import Backend, Plan
from doppler_engine.backends.step import Step
from doppler_engine.config.sections import LensConfig
from doppler_engine.errors import refuse
from doppler_engine.graph import ops
from doppler_engine.graph.edits import Edit, EditKind, EditSite
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.passes import with_interventions
from doppler_engine.loading.model import ResolvedModel

RESIDUAL_STAGES = ("embed_out", "attn_input", "post_attn", "layer_out", "pre_final_norm")
_ROWS = 64  # of a step


class LensReading(NamedTuple):
    """A row for each position."""

    token_ids: Ints  # the chosen tokens
    logprobs: Floats
    top_token_ids: Ints
    top_logprobs: Floats


def chosen_token(model: ResolvedModel, lens: LensConfig, key: str) -> int | None:
    vocabulary = model.spec.vocabulary
    if lens.top_tokens > vocabulary:
        raise refuse(f"{key}.top_tokens", f"the model has only {vocabulary} tokens")
    if lens.token is None:
        return None
    tokens = (
        [lens.token] if isinstance(lens.token, int) else model.tokenizer.encode(lens.token, add_special_tokens=False)
    )
    if len(tokens) != 1:
        raise refuse(f"{key}.token", f"{lens.token!r} is {len(tokens)} tokens, {tokens}; give one, or its id")
    if tokens[0] >= vocabulary:
        raise refuse(f"{key}.token", f"token {tokens[0]} is outside the model's vocabulary of {vocabulary}")
    return tokens[0]


class Lens:
    """A small plan over the loaded weights, made on first use. Rows enter it as an intervention's replacements."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._plan: Plan | None = None
        self._top = 0

    def read(self, rows: Floats, tokens: Sequence[int], top: int) -> LensReading:
        count = len(rows)
        found = LensReading(
            np.array(tokens, np.int64),
            np.full(count, np.nan, np.float32),
            np.zeros((count, top), np.int64),
            np.full((count, top), np.nan, np.float32),
        )
        usable = np.flatnonzero(np.isfinite(rows).all(axis=1))
        try:
            for start in range(0, len(usable), _ROWS):
                own = usable[start : start + _ROWS]
                (plan := self._plan_for(top)).submit(self._step(rows[own], found.token_ids[own]))
                draws = plan.collect()
                own, finite = own[draws.finite], draws.finite
                found.logprobs[own] = draws.logprobs[finite]
                found.top_token_ids[own] = draws.top_token_ids[finite, :top]
                found.top_logprobs[own] = draws.top_logprobs[finite, :top]
        except BaseException:
            self.close()  # a step may still be in flight
            raise
        return found

    def _plan_for(self, top: int) -> Plan:
        if not self._plan or top > self._top:
            self.close()
            graph, [select] = self._graph, self._graph.each(ops.SelectOutputs)
            placeholder = replace(graph.each(ops.Embed)[0], out=select.x)
            head = Graph((placeholder, *graph.ops[graph.ops.index(select) :]), graph.logits, {})
            sizes = replace(Capacity.for_one_sequence(_ROWS, _ROWS), generates=False, scores=True, top_logprobs=top)
            self._site, self._top = select.x.name, top
            self._plan = self._backend.compile(with_interventions(head, [EditSite(self._site, 1, True)]), sizes, 1)
        return self._plan

    def _step(self, rows: Floats, targets: Ints) -> Step:
        each, zeros = np.arange(len(rows)), np.zeros(len(rows), np.int64)
        edits = [(Edit(self._site, EditKind.REPLACE, row),) for row in rows]
        return Step(zeros, each, zeros, np.zeros((1, 1, 1), np.int64), each, targets, {}, {}, None, None, {}, edits)

    def close(self) -> None:
        plan, self._plan = self._plan, None
        if plan:
            plan.close()
