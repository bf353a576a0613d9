import pytest

from doppler_engine.experiments.report import plots
from doppler_engine.experiments.report.metrics import Metric, metrics_of, plot_points
from doppler_engine.experiments.report.plots import key_axis, metric_axis
from tests.report.sweeps import row

ACCURACY = Metric("accuracy")


def plotted(keys, rows):
    panel = plots.panels(keys, rows)[0]
    return panel, panel.plots([ACCURACY])[0]


def accuracy(value, margin):
    return {"accuracy": value, "accuracy_low": value - margin, "accuracy_high": value + margin}


def tips(series):
    return [mark.tip.splitlines()[0] for mark in series.marks]


def test_seeds_are_pooled_and_other_keys_are_not():
    rows = [
        row(0, t=t, model=model, seed=seed, **accuracy(base + t + seed / 100, 0.1))
        for t in (0.2, 0.1)
        for model, base in (("small", 0), ("large", 0.5))
        for seed in (0, 1, 2)
    ]
    panel, plot = plotted(["t", "model", "seed"], rows)
    assert panel.legend == ["model=small", "model=large"]
    assert [tips(series) for series in plot.series] == [
        ["0.1100, 0.0100 to 0.210 (3 jobs)", "0.2100, 0.110 to 0.310 (3 jobs)"],
        ["0.6100, 0.510 to 0.710 (3 jobs)", "0.7100, 0.610 to 0.810 (3 jobs)"],
    ]


def test_marks_lie_where_the_ticks_say():
    rows = [row(0, t=t, seed=seed, **accuracy(t + seed / 10, 0.2)) for t in (0.2, 0.6) for seed in (-1, 0, 1)]
    _, plot = plotted(["t", "seed"], rows)
    x, y = ({text: place for place, text in ticks} for ticks in (plot.x_ticks, plot.y_ticks))
    mark = plot.series[0].marks[1]
    assert (mark.x, mark.low, mark.y, mark.high) == (x["0.6"], y["0.4"], y["0.6"], y["0.8"])
    assert y["0.8"] < y["0.4"]


def test_a_repeated_job_is_not_another_seed_and_a_missing_value_is_not_zero():
    rows = [row(0, seed=seed, accuracy=value) for seed, value in [(0, 1.0), (0, 1.0), (1, 0.0), (2, None)]]
    [point] = plot_points([rows], ACCURACY)
    assert (point.mean, point.interval) == (0.5, None)


def test_seeds_that_agree_leave_the_interval_as_wide_as_it_was():
    [point] = plot_points([[row(seed, seed=seed, **accuracy(0.5, 0.25)) for seed in (0, 1)]], ACCURACY)
    assert point.interval == (0.25, 0.75)


def test_a_constant_is_not_plotted():
    rows = [row(t, t=t, accuracy=t / 10, stop_rate=1.0) for t in (1, 2)]
    assert [plot.metric for plot in plots.panels(["t"], rows)[0].plots([Metric("stop_rate"), ACCURACY])] == [ACCURACY]


def test_the_seed_is_an_axis_only_when_alone():
    rows = [row(job, t=1, seed=seed, **accuracy(0.5 + job / 4, 0.25)) for job, seed in enumerate([7, 1000])]
    assert [panel.key for panel in plots.panels(["seed", "t"], rows)] == ["t"]
    _, plot = plotted(["seed"], rows)
    assert tips(plot.series[0]) == ["0.5000, 0.250 to 0.750 (job 0)", "0.7500, 0.500 to 1.00 (job 1)"]
    assert not plot.series[0].is_joined


def test_a_search_is_a_scatter_that_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(plots, "MOST_QUALITY_POINTS", 10)
    rows = [row(job, t=job / 7, p=job / 11, accuracy=(job * 37 + 5) % 100 / 100) for job in range(100)]
    panel, plot = plotted(["t", "p"], rows)
    [series] = plot.series
    assert (panel.legend, series.is_joined, len(series.marks), plot.left_out) == ([], False, 10, 90)
    assert {"0", "0.9900"} <= {tip.split()[0] for tip in tips(series)}


@pytest.mark.parametrize(
    ("values", "kind", "labels"),
    [
        ([1, 0.5, 1.0, 0], "linear", ["0", "0.5", "1"]),
        ([1, 4, 16, 64], "log", ["1", "4", "16", "64"]),
        ([index / 101 for index in range(1, 101)], "linear", ["0.0", "0.2", "0.4", "0.6", "0.8", "1.0"]),
        ([None, 40, 5], "categorical", ["5", "40", "null"]),
        ([True, 1, [1], {"a": 1}], "categorical", ["1", "true", "[1]", '{"a": 1}']),
        (["some/long/folder/of/models/a", "some/long/folder/of/models/b"], "categorical", ["…a", "…b"]),
    ],
)
def test_an_axis_fits_its_values(values, kind, labels):
    axis = key_axis(values)
    assert (axis.kind, [text for _, text in axis.ticks]) == (kind, labels)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (-3, -3), (1, 1 + 1e-15), (1, 1 + 1e-7), (1e9, 1e9 + 10), (2, 1e304), (-1e304, 1e304)]
)
def test_extreme_ranges_get_distinct_ticks(low, high):
    axis = metric_axis([low, high], low, high)
    assert 0 < axis.place(low) <= axis.place(high) < 1
    assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 7


def test_metrics_are_the_numbers_that_were_measured_with_quality_first():
    fields = {"weight_bytes": 2**21, "load_seconds": 1.0, "stop_rate": 1.0, "stop_rate_stderr": 0.1}
    rows = [row(0, seed=1, weights_reused=True, peak_device_bytes=None, **fields), row(1, seed=2, accuracy=0.5)]
    metrics = metrics_of(rows, ["seed"], {})
    assert [(metric.label, metric.is_quality, metric.text(rows[0])) for metric in metrics] == [
        ("accuracy", True, ""),
        ("stop_rate", True, "1.000"),
        ("load_seconds", False, "1.000"),
        ("weight_bytes (MiB)", False, "2.000"),
    ]
