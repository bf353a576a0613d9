"""Whether a tiered cache compresses. Unpacking costs arithmetic and saves traffic, so `auto` asks the device."""

from collections.abc import Iterator

from doppler_engine.backends.capacity import Compression
from doppler_engine.config import views
from doppler_engine.config.root import InferenceConfig
from doppler_engine.runtime.device_ratio import measure_ratio


def decide_gating(config: InferenceConfig, gating: views.GatingConfig) -> Iterator[tuple[str, float | None, str]]:
    """The fields of `gating` that change when it is resolved, with their values and reasons."""
    if gating.mode != "auto":
        for name in ("min_alu_bw_ratio", "alu_bw_ratio"):
            if getattr(gating, name) is not None:
                yield name, None, f"the mode is {gating.mode}, so no ratio counts"
    elif gating.alu_bw_ratio == "auto":
        yield "alu_bw_ratio", measure_ratio(config), "FLOP per byte, measured on this device"


def gate_verdict(config: InferenceConfig) -> tuple[str, str]:
    """What `auto` comes to in a resolved config, and why."""
    assert config.kv_cache.name == "tiered"
    gating = config.kv_cache.tiering.gating
    verdict, relation = ("on", "reaches") if _is_open(gating) else ("off", "is below")
    return verdict, f"{gating.alu_bw_ratio} FLOP per byte {relation} the minimum of {gating.min_alu_bw_ratio}"


def compression_of(config: InferenceConfig) -> Compression | None:
    """For a resolved config."""
    cache = config.kv_cache
    if cache.name != "tiered" or not _is_open(cache.tiering.gating):
        return None
    keys, values = cache.tiering.compression.keys, cache.tiering.compression.values
    if keys == values == "none":
        return None
    return Compression(
        cache.tiering.hot_window, cache.dtype if keys == "none" else keys, cache.dtype if values == "none" else values
    )


def _is_open(gating: views.GatingConfig) -> bool:
    if gating.mode != "auto":
        return gating.mode == "force_on"
    assert gating.alu_bw_ratio is not None
    assert gating.min_alu_bw_ratio is not None
    return views.decided(gating.alu_bw_ratio) >= gating.min_alu_bw_ratio
