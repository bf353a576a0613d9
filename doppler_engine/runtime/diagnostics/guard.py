"""The finiteness guard: the device checks the residual stream after each block, and the logits."""

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import CheckFinite
from doppler_engine.graph.parts import Value

_GUARDED = ("embed_out", "post_attn", "layer_out", "logits_final")


class FinitenessGuard:
    def __init__(self, graph: Graph) -> None:
        self.checks = {
            stage: CheckFinite(Value(f"{stage} guard", 1, part.value.axis, 1), part.value)
            for stage, part in graph.stages.items()
            if stage.name in _GUARDED
        }

    def finding(self, graph: Graph, ledger: Floats, positions: Ints, outputs: Ints, prompt_length: int) -> str | None:
        """The first place with a NaN or an infinity in one sequence's rows of a step."""
        for stage, check in self.checks.items():
            rows = outputs if check.out.axis == "outputs" else np.arange(len(positions))
            if len(found := rows[ledger[rows, graph.ledger[check.out].start] != 0]):
                position = int(positions[found[0]])
                where = stage.name if stage.layer is None else f"layer {stage.layer} ({stage.name})"
                step = (
                    f"decode step {position - prompt_length + 1}"
                    if position >= prompt_length
                    else "step 0, the prefill"
                )
                return f"the first NaN or infinity is in {where} at {step}, position {position}"
        return None
