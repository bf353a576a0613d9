"""The fields of manifest.json that describe the model, for readers that do not look at config.json."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from doppler_engine.artifacts.checkpoint import FULL, SLIDING
from doppler_engine.artifacts.rdrr.document import MANIFEST, Json
from doppler_engine.artifacts.rdrr.inference import transformers_settings
from doppler_engine.artifacts.stored_checkpoint import StoredCheckpoint
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import InputError
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.tokenizer import chat_template_text, end_of_sequence_ids, load_tokenizer
from doppler_engine.models.decoder import build_decoder
from doppler_engine.models.family import read_architecture, text_settings
from doppler_engine.models.spec import AttentionSpec, ModelSpec
from doppler_engine.models.weights import Weights

log = logging.getLogger(__name__)

_TEMPLATE_MARKS = {
    "<start_of_turn>": "gemma",
    "<|start_header_id|>": "llama3",
    "<|channel|>": "gpt-oss",
    "<|im_start|>": "chatml",
}


def checked_model(model: ModelConfig, checkpoint: StoredCheckpoint) -> tuple[Graph, list[str]]:
    """Its graph, and the tensors that text needs, in layer order. A checkpoint that could not run is refused here."""
    spec, layout = read_architecture(text_settings(checkpoint.json("config.json")), model.ignore_settings)
    graph = build_decoder(spec, Weights(checkpoint, layout, spec), 1)
    names = [name for name in checkpoint.tensors if not layout.leaves_unused(name)]
    return graph, sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(8), name))


def describe_model(model: ModelConfig, checkpoint: StoredCheckpoint, files: Collection[str]) -> Json:
    """`files` are the names of the small files that will be beside the manifest."""
    settings = text_settings(checkpoint.json("config.json"))
    spec, _ = read_architecture(settings, model.ignore_settings)
    tokenizer = load_tokenizer(model, checkpoint)
    kinds = {
        "tokenizer.json": {"type": "bundled", "file": "tokenizer.json"},
        "tokenizer.model": {"type": "sentencepiece", "sentencepieceModel": "tokenizer.model"},
    }
    described = {
        # Nothing here comes from a path, so that a copy of the source gives the same bytes.
        "modelId": f"{settings['model_type']}-{len(spec.layers)}x{spec.hidden}",
        "modelType": "transformer",
        "eos_token_id": list(end_of_sequence_ids(checkpoint, settings, tokenizer)) or None,
        "tokenizer": next(
            (kind | {"vocabSize": spec.vocabulary} for name, kind in kinds.items() if name in files), None
        ),
        **_blocks(spec, settings),
    }
    if described["inference"] and _reads_back(described, spec, checkpoint):
        template = chat_template_text(model, checkpoint) or ""
        name = next((name for mark, name in _TEMPLATE_MARKS.items() if mark in template), checkpoint.template_name)
        described["inference"]["chatTemplate"] = {"type": name, "enabled": name is not None}
    else:
        log.info("the manifest's own fields cannot describe this model, so only doppler-engine can run the artifact")
        described["inference"] = None
    return described


def _reads_back(described: Json, spec: ModelSpec, checkpoint: StoredCheckpoint) -> bool:
    """Whether the description gives the same architecture again. The format lacks fields for many features."""
    try:
        shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
        return read_architecture(transformers_settings(described, shapes, Path(MANIFEST)), ())[0] == spec
    except InputError:
        return False


def _blocks(spec: ModelSpec, settings: Json) -> Json:
    attending = [layer.mixer for layer in spec.layers if layer.mixer.name == "attention"]
    if not attending:
        return {"architecture": None, "moeConfig": None, "inference": None}
    attention, ffn = attending[0], spec.layers[0].ffn
    experts = None
    if ffn.name == "experts":
        format = "gpt-oss" if ffn.bias else "mixtral"
        experts = {"numExperts": ffn.count, "numExpertsPerToken": ffn.chosen, "expertFormat": format}
    sizes = {
        "numLayers": len(spec.layers),
        "hiddenSize": spec.hidden,
        "intermediateSize": ffn.width,
        "numAttentionHeads": attention.heads,
        "numKeyValueHeads": attention.kv_heads,
        "headDim": attention.head_dim,
        "vocabSize": spec.vocabulary,
        "maxSeqLen": settings.get("max_position_embeddings") or spec.context,
    }
    return {"architecture": sizes, "moeConfig": experts, "inference": _inference(spec, attending)}


def _inference(spec: ModelSpec, attending: list[AttentionSpec]) -> Json:
    attention, window = attending[0], max(mixer.window or 0 for mixer in attending) or None
    types = [SLIDING if mixer.window else FULL for mixer in attending]
    is_mixed = len(set(types)) > 1
    return {
        "schema": None,
        "attention": {
            "queryPreAttnScalar": round(attention.scale**-2, 6),
            "attnLogitSoftcapping": attention.cap,
            "slidingWindow": window,
            "queryKeyNorm": attention.head_norms,
            "attentionOutputGate": attention.output_gate,
            "causal": True,
            "attentionBias": attention.qkv_bias,
        },
        "normalization": {
            "rmsNormEps": spec.norm.eps,
            "rmsNormWeightOffset": spec.norm.gain_offset == 1,
            "postAttentionNorm": True,
            "preFeedforwardNorm": spec.post_norms,
            "postFeedforwardNorm": spec.post_norms,
        },
        "ffn": {"activation": spec.layers[0].ffn.activation.name, "gatedActivation": True, "swigluLimit": None},
        "rope": {"mropeInterleaved": False, "mropeSection": None, "partialRotaryFactor": None}
        | _rope(next((mixer for mixer in attending if not mixer.window), attention), "")
        | _rope(next((mixer for mixer in attending if mixer.window), attention), "Local"),
        "output": {
            "finalLogitSoftcapping": spec.logit_cap,
            "tieWordEmbeddings": spec.tied_head,
            "scaleEmbeddings": spec.embedding_scale != 1,
            "embeddingTranspose": False,
            "embeddingVocabSize": spec.vocabulary,
        },
        "layerPattern": {
            "type": "custom" if is_mixed else "uniform",
            "globalPattern": None,
            "period": None,
            "offset": None,
            "layerTypes": types if is_mixed else None,
        },
        "chatTemplate": None,
        "pipeline": None,
    }


def _rope(attention: AttentionSpec, local: str) -> Json:
    """The base and a linear factor follow from the first two frequencies. Any other scaling fails to read back."""
    first, second = (*filter(None, attention.rope.frequencies), 1.0, 1.0)[:2] if attention.rope else (1.0, 1.0)
    theta, factor = (float(f"{value:.9g}") for value in ((first / second) ** (attention.head_dim / 2), 1 / first))
    return {
        f"rope{local}Theta": theta,
        f"rope{local}ScalingType": None if factor == 1 else "linear",
        f"rope{local}ScalingFactor": factor,
        **{("ropeLocalYarn" if local else "yarn") + key: None for key in ("BetaFast", "BetaSlow", "OriginalMaxPos")},
    }
