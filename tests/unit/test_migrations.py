"""The rules of migration, with changes that no release has made yet. tests/compatibility has the real ones."""

import json
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine import storage
from doppler_engine.config import migrate
from doppler_engine.config.checks import cross_faults
from doppler_engine.config.tree import to_tree

PROBE = "{id: p, stage: layer_out, layers: null, positions: null, dims: null}"


@pytest.fixture(autouse=True)
def _further_changes(monkeypatch):
    """As if version 2 had added a probe's `save` and `sampling.min_p`, and retired `scheduler.spin`."""
    added = [("diagnostics.probes.*.save", "tensors"), ("sampling.min_p", 0.25)]
    changes = {
        "added": migrate.changes()["added"] + [{"version": 2, "key": key, "value": value} for key, value in added],
        "retired": [{"key": "scheduler.spin", "reason": "it is decided for each device"}],
    }
    monkeypatch.setattr(migrate, "changes", lambda: changes)


def loaded(text, *overrides):
    Path("config.yaml").write_text(text)
    return de.load_config("config.yaml", overrides)


def test_a_list_item_of_an_older_file_or_of_any_override_gets_the_field():
    stated = f"defaults: [base]\ndiagnostics: {{probes: [{PROBE}]}}\n"
    assert loaded(stated).probes[0].save == loaded(stated + "schema_version: 1").probes[0].save == "tensors"
    assert loaded(stated.replace("dims: null", "dims: null, save: records")).probes[0].save == "records"
    assert loaded("defaults: [base]\nschema_version: 2", f"diagnostics.probes=[{PROBE}]").probes[0].save == "tensors"


def test_so_does_a_swept_value(doppler):
    Path("s.yaml").write_text(f"defaults: [base]\nsweep: {{grid: {{diagnostics.probes: [[], [{PROBE}]]}}}}")
    assert doppler("check", "s.yaml")[1].count("save: tensors") == 1


def test_a_file_of_this_version_must_be_whole():
    with pytest.raises(de.ConfigError, match=r"diagnostics.probes.0.save: is missing"):
        loaded(f"defaults: [base]\nschema_version: 2\ndiagnostics: {{probes: [{PROBE}]}}")
    with pytest.raises(de.ConfigError, match=r"sampling.min_p: is missing"):
        loaded("defaults: [base]\nsampling: {top_k: 3}", "~sampling.min_p")


def test_a_bundled_value_is_never_masked():
    Path("sampling").mkdir()
    Path("sampling/partly.yaml").write_text("defaults: [greedy]\ntop_k: 3")
    whole = to_tree(de.load_config().sampling)
    Path("sampling/whole.yaml").write_text(json.dumps({key: whole[key] for key in whole if key != "min_p"}))
    assert loaded("defaults: [base]\nschema_version: 1\nsampling: {top_k: 3}").sampling.min_p is None
    assert loaded("defaults: [base, sampling: partly]").sampling.min_p is None
    assert loaded("defaults: [base, sampling: whole]\nschema_version: 2").sampling.min_p == 0.25


def test_a_retired_key_is_accepted_with_one_notice(doppler):
    Path("old.yaml").write_text("defaults: [base]\nscheduler: {spin: 3}")
    for arguments in (["old.yaml"], ["scheduler.spin=3"], ["old.yaml", "sampling.max_tokens=1,2"]):
        status, config, notices = doppler("check", *arguments)
        assert (status, "spin" in config) == (0, False)
        assert notices == "warning: scheduler.spin no longer has an effect: it is decided for each device\n"


def test_a_stored_file_passes_each_later_upgrade_in_order(monkeypatch):
    upgrades = tuple(lambda content, step=step: {"steps": [*content["steps"], step]} for step in (2, 3, 4))
    monkeypatch.setitem(storage.FORMATS, "notes", storage.Format(None, upgrades))
    assert storage.checked_stored({"format_version": 2, "steps": []}, Path("n"), "notes") == {
        "format_version": 4,
        "steps": [3, 4],
    }
    with pytest.raises(de.InputError, match="has format 5, which is newer than this release's 4"):
        storage.checked_stored({"format_version": 5}, Path("n"), "notes")


def test_a_check_that_names_a_key_which_does_not_exist_fails():
    config = de.load_config()
    spec = type("Spec", (), {"checks": [lambda fields: [fields["task.sampels"]]], "constrains": False})
    with pytest.raises(KeyError, match="sampels"):
        cross_faults(to_tree(config), spec, [])
