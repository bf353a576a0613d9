"""Heat maps with a row for each layer: a run's logit lens, and a sweep over where an intervention acts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any, NamedTuple

from doppler_engine.artifacts.probe_tensors import ProbeFile, probe_tensor_files, read_probe_file
from doppler_engine.config.sections import LensConfig
from doppler_engine.experiments.comparison import Ranking, Standing
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord, job_run
from doppler_engine.experiments.values import head, is_number, order, value_text

MOST_LENS_SAMPLES = 4
MOST_LENS_POSITIONS = 32
_STEPS = 8  # of a colour, as in report.css
_SWEPT = re.compile(r"interventions\.\d+\.(layers|positions|dims\.heads|dims)(\.0)?")
_AXES = {"layers": "layer", "positions": "position", "dims.heads": "head", "dims": "dim"}


class LayerCell(NamedTuple):
    text: str
    heat: int  # from -_STEPS to _STEPS
    tip: str


class LayerMap(NamedTuple):
    title: str
    across: str
    columns: list[tuple[str, str]]  # each with the token that stands there, if that is known
    rows: list[tuple[str, list[LayerCell | None]]]
    note: str


def intervention_map(sweep: SweepRecord, ranking: Ranking) -> LayerMap | None:
    """If the sweep varies an intervention's layer, and its head, position or dim."""
    axes = [(key, _AXES[found[1]]) for key in ranking.keys if (found := _SWEPT.fullmatch(key))]
    down = next((key for key, axis in axes if axis == "layer"), None)
    across, name = next(((key, axis) for key, axis in axes if axis != "layer"), (None, ""))
    if not (down and across):
        return None
    cells = defaultdict[tuple[object, object], list[Standing]](list)
    for each in ranking.standings:
        cells[order(_bare(each.settings[down])), order(_bare(each.settings[across]))].append(each)
    means = {place: fmean(each.mean for each in alike) for place, alike in cells.items()}
    middle = median(means.values())
    reach = max(abs(mean - middle) for mean in means.values())
    decimals = max(0, 2 - math.floor(math.log10(reach))) if reach else 2

    def cell(layer: Any, column: Any) -> LayerCell | None:
        if not (alike := cells.get(place := (order(layer), order(column)))):
            return None
        gap = means[place] - middle
        interval = "" if alike[1:] else f", 95% interval {ranking.ends(alike[0].interval)} (job {alike[0].jobs[0]})"
        tip = f"layer {value_text(layer)}, {name} {value_text(column)}: {ranking.figure(means[place])}{interval}"
        return LayerCell(f"{gap:+z.{decimals}f}", round(_STEPS * gap / reach) if reach else 0, tip)

    layers, columns = (
        sorted({order(value := _bare(each.settings[key])): value for each in ranking.standings}.values(), key=order)
        for key in (down, across)
    )
    tokens = _first_tokens(job_run(sweep, ranking.standings[0].jobs[0])) if name == "position" else {}
    note = f"Each cell is its difference from the median of all, {ranking.figure(middle)}: blue above, orange below."
    note += " It is the mean over the other keys." * (len(cells) < len(ranking.standings))
    return LayerMap(
        f"{ranking.metric} by layer and {name}",
        name,
        [(value_text(each), tokens.get(each, "") if is_number(each) else "") for each in columns],
        [(value_text(layer), [cell(layer, column) for column in columns]) for layer in layers],
        note + " The tokens are those of the first record." * bool(tokens),
    )


def _bare(value: Any) -> Any:
    """The one number in [9], or in {heads: [9]}."""
    while isinstance(value, list | dict) and len(value) == 1:
        [value] = value.values() if isinstance(value, dict) else value
    return value


def _first_tokens(run: StoredRun) -> dict[float, str]:
    """By position. Only a score has the text of each of its prompt's tokens."""
    first = next(run.results())
    texts = first.token_texts[:-1] if hasattr(first, "is_greedy") else []
    return {each: _spelled(texts[each]) for each in range(-len(texts), len(texts))}


def _spelled(token: str) -> str:
    return head(token.replace("\n", "↵").replace(" ", "·"), 12)


def lens_maps(run: StoredRun) -> list[tuple[str, list[LayerMap]]]:
    """For the first sample of each of the first records: its name, and two maps for each lens."""
    lenses = [probe.id for probe in run.config.probes if isinstance(probe.save, LensConfig)]
    found: dict[str | int, list[LayerMap]] = {}
    for path in probe_tensor_files(run.path) if lenses else ():
        if len(found) == MOST_LENS_SAMPLES:
            break
        if (name := read_probe_file(path, ()).about["id"]) not in found:
            file = read_probe_file(path)
            found[name] = [each for lens in lenses for each in _maps_of_lens(file, lens)]
    return [(str(name), maps) for name, maps in found.items() if maps]


def _maps_of_lens(file: ProbeFile, probe: str) -> Iterator[LayerMap]:
    layers = {name: each for name, each in file.about["tensors"].items() if each["probe"] == probe}
    texts = {int(token): _spelled(text) for token, text in file.about.get("token_texts", {}).items()}

    def last(name: str, *parts: str) -> list[tuple[Any, ...]]:
        return list(
            zip(*(file.tensors[f"{name}.{part}"][-MOST_LENS_POSITIONS:].tolist() for part in parts), strict=True)
        )

    def cell(text: str | None, tokens: list[int], logprobs: list[float]) -> LayerCell:
        if math.isnan(logprobs[0]):
            return LayerCell("NaN", 0, "the values are not finite")
        tip = "\n".join(f"{texts[token]} {math.exp(each):.3g}" for token, each in zip(tokens, logprobs, strict=True))
        return LayerCell(text or texts[tokens[0]], round(_STEPS * math.exp(logprobs[0])), tip)

    if not (inputs := last(first := next(iter(layers)), "positions", "input_ids")):
        return
    labels = {name: each["stage"] if each["layer"] is None else str(each["layer"]) for name, each in layers.items()}
    cut = f" These are the last {MOST_LENS_POSITIONS} positions." * (
        len(file.tensors[f"{first}.positions"]) > len(inputs)
    )
    yield LayerMap(
        f"{probe}: the likeliest next token",
        "position, and its token",
        [(str(position), texts[token]) for position, token in inputs],
        [
            (labels[name], [cell(None, *each) for each in last(name, "top_token_ids", "top_logprobs")])
            for name in layers
        ],
        f"A stronger colour is a higher probability. Point at a cell for the runners-up.{cut}",
    )
    yield LayerMap(
        f"{probe}: the chosen token's log-probability",
        "position, and the chosen token",
        [(str(position), texts[token]) for position, token in last(first, "positions", "token_ids")],
        [
            (
                labels[name],
                [cell(f"{each:z.1f}", [token], [each]) for token, each in last(name, "token_ids", "logprobs")],
            )
            for name in layers
        ],
        f"A stronger colour is a higher probability.{cut}",
    )
