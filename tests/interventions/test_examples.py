"""The bundled examples of interventions, and their reports."""

import re
from html import unescape
from pathlib import Path
from statistics import median

import pytest

import doppler_engine as de
from tests.support import tiny
from tests.support.sweeps import column

FROM_CLEAN = "interventions.0.source.run=clean"


def table_of(page, section):
    """The column headings and the cells of the first heat map in that section."""
    table = page.partition(f'<section id="{section}">')[2].partition("</table>")[0]
    headings = [unescape(re.sub("<.*?>", " ", each)).split() for each in re.findall('scope="col">(.*?)</th>', table)]
    return headings, [
        (style, unescape(text)) for style, text in re.findall(r'<td class="(.*?)".*?>(.*?)</td>', table, re.DOTALL)
    ]


@pytest.mark.thorough
def test_the_patching_examples_draw_their_maps_on_a_tiny_model(checkpoints):
    records = [{"context": text, "choices": ["x", "y"], "answer": 0} for text in ("<b>a", "<i>b")]
    small = [*tiny.overrides(checkpoints("plain")), "model.revision=auto"]
    de.run(de.load_config(None, ["experiment=ioi_clean", *small, tiny.write_records(records), "output.dir=clean"]))
    page = de.report("clean").read_text()
    headings, cells = table_of(page, "lens")
    assert headings == [["0", "<s>"], ["1", "<"], ["2", "b"], ["3", ">"], ["4", "a"]]
    assert len(cells) == 2 * 5
    assert "<code><s>" not in page

    small += [
        tiny.write_records([each | {"context": "<u>c"} for each in records]),
        FROM_CLEAN,
        "interventions.0.layers.0=0,1",
    ]
    de.sweep(None, ["experiment=ioi_heads", *small, "interventions.0.dims.heads.0=0,1,2", "output.dir=heads"])
    headings, cells = table_of(de.report("heads", metric="logit_difference").read_text(), "layers")
    gaps = [each - median(column("heads", "logit_difference")) for each in column("heads", "logit_difference")]
    assert headings == [["0"], ["1"], ["2"]]
    assert [float(text) for _, text in cells] == pytest.approx(gaps, abs=max(map(abs, gaps)) / 100)
    assert cells[gaps.index(strongest := max(gaps, key=abs))][0] == "h8" + " below" * (strongest < 0)

    de.sweep(None, ["experiment=ioi_positions", *small, "interventions.0.positions.0=2,-1", "output.dir=places"])
    assert table_of(de.report("places").read_text(), "layers")[0] == [["-1", "c"], ["2", "u"]]


@pytest.mark.hub
def test_gpt2_has_the_name_movers_that_wang_et_al_found():
    """Interpretability in the Wild (2022). The benchmark `against_hooks` sweeps the earlier layers too."""
    name_mover, s_inhibition, negative_name_movers = (9, 9), {(7, 3), (7, 9), (8, 6), (8, 10)}, [(10, 7), (11, 10)]
    de.run(de.load_config(None, ["experiment=ioi_clean", "backend=numpy", "output.dir=clean"]))
    late = "interventions.0.layers.0=range(7,12)"
    de.sweep(None, ["experiment=ioi_heads", FROM_CLEAN, late, "backend=numpy", "output.dir=heads"])
    keys = "logit_difference", "interventions.0.layers.0", "interventions.0.dims.heads.0"
    ranked = [(layer, head) for _, layer, head in sorted(zip(*(column("heads", key) for key in keys), strict=True))]
    assert set(ranked[-5:]) == {name_mover, *s_inhibition}
    assert ranked[:2] == negative_name_movers


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.hub)])
def test_the_steering_example(is_real, checkpoints):
    model = ["backend=numpy"] if is_real else [*tiny.overrides(checkpoints("plain")), "sampling.max_tokens=1"]
    de.run(de.load_config(None, ["experiment=moods", *model, "output.dir=moods"]))
    swept = [
        "interventions.0.source.run=moods",
        "interventions.0.scale=-1,0,1",
        *["interventions.0.layers=[1]"] * (not is_real),
    ]
    de.sweep(None, ["experiment=steering", *model, *swept, "output.dir=steering"])
    assert len(set(column("steering", "mean_logprob"))) == 3
    against, plain, towards = column("steering", "accuracy")
    assert not is_real or against < plain < towards


@pytest.mark.parametrize("name", ["ioi_heads", "moods", "steering"])
def test_the_docs_show_an_example_as_it_is_bundled(name):
    root = Path(__file__).parents[2]
    lines = (root / f"conf/experiment/{name}.yaml").read_text().splitlines(keepends=True)
    assert "".join(line for line in lines if not line.startswith("#")) in (root / "docs/interventions.md").read_text(
        encoding="utf-8"
    )
