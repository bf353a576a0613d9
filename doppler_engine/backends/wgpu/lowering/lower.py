"""The kernels of each op."""

from collections.abc import Sequence

from doppler_engine.backends.wgpu.lowering import attention, experts, products, recurrent, rowwise
from doppler_engine.backends.wgpu.lowering.context import Dispatches, StepContext
from doppler_engine.backends.wgpu.program import Dispatch
from doppler_engine.backends.wgpu.readout import GpuReadout
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.fusion import Fused


def lower(context: StepContext, readout: GpuReadout, adaptations: Sequence[Adaptation]) -> list[Dispatch]:
    dispatches = [dispatch for op in context.ops for dispatch in _lower(context, op, readout, adaptations)]
    return dispatches + readout.dispatches(context.layout, context.buffer(context.graph.logits))


def _lower(context: StepContext, fused: Fused, readout: GpuReadout, adaptations: Sequence[Adaptation]) -> Dispatches:
    match op := fused.main:
        case ops.Embed():
            return rowwise.embed(context, op, fused, readout.last_drawn)
        case ops.Normalize():
            return rowwise.normalize(context, op, fused)
        case ops.SelectOutputs():
            return rowwise.select_outputs(context, op)
        case ops.Observe():
            return rowwise.observe(context, op)
        case ops.MatMul():
            return products.product(context, op, fused, adaptations)
        case ops.RopeAndCache():
            return attention.rotate_and_store(context, op)
        case ops.Attention():
            return attention.attend(context, op)
        case ops.TopKRouter():
            return experts.route(context, op)
        case ops.MixExperts():
            return experts.mix(context, op, fused)
        case ops.Convolve():
            return recurrent.convolve(context, op)
        case ops.DeltaScan():
            return recurrent.delta_scan(context, op)
        case ops.GatedHeadNorm():
            return recurrent.gated_head_norm(context, op)
    raise NotImplementedError(f"{type(op).__name__} runs only as part of the op before it")
