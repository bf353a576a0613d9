import re

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.experiments.report.page import run_report
from doppler_engine.experiments.store import StoredRun
from doppler_engine.tasks.energy.report import picture
from tests.energy.support import config


def painted(strokes, side):
    pixels = np.zeros((side, side))
    for opacity, path in strokes:
        for stroke in re.findall(r"M(\d+) (\d+)\.5h(\d+)", path):
            x, y, length = map(int, stroke)
            pixels[y, x : x + length] = float(opacity)
    return pixels.tolist()


def test_the_page_draws_the_board_its_rules_and_the_curve():
    run = de.run(config("backend=numpy", "loop.max_steps=4", "symmetry.weight=0.01"))
    page, [line] = run_report(StoredRun(run.dir)), run.results
    drawing = page.partition('aria-label="rounded board"')[2].partition("</svg>")[0]
    board = painted(re.findall(r'opacity="(.+?)" d="(.+?)"', drawing), 5)
    assert board == [list(map(int, row)) for row in line.board]
    assert "mirror_x: not satisfied" in page
    assert re.findall(r"\(energy, step (\d+)\)", page) == ["0", "1", "2", "3", "4"]

    (run.dir / "state.safetensors").write_bytes(b"damaged")
    with pytest.raises(de.InputError, match="cannot read the board"):
        run_report(StoredRun(run.dir))


def test_a_large_board_is_drawn_as_means_of_blocks():
    cells = np.zeros((257, 257), np.uint8)
    cells[-1], cells[:3, :3] = 1, 1
    drawn = picture("board", cells)
    expected = np.zeros((86, 86))
    expected[-1], expected[0, 0] = 0.5, 1  # the last blocks are two cells high
    assert drawn.block == 3
    assert painted(drawn.strokes.items(), drawn.side) == expected.tolist()


def test_an_l2_state_has_only_its_curve():
    page = run_report(StoredRun(de.run(config("backend=numpy", task="energy_l2")).dir))
    assert re.findall(r'role="img" aria-label="(.+?)"', page) == ["energy against step"]


def test_rows_are_listed_by_rank():
    page = run_report(StoredRun(de.run(de.load_config(None, ["experiment=energy_head", "backend=numpy"])).dir))
    assert re.findall(r'<td class="">(.+?)</td>', page) == ["sourced", "terse", "off-topic", "rambling"]
