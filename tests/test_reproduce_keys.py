"""`reproduce` serves a stored result only for the same settings, data and code."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from stvqa import api
from stvqa.data.store import from_arrays, write_features
from stvqa.reproduce import jobs, keys
from stvqa.training.presets import preset


@pytest.fixture
def config(own_data):
    Path(own_data["folder"], "test.csv").write_text("video,question,answer,a0,a1\nv6,what,0,a,b")
    write_store(own_data["folder"])
    return preset("custom", own_data | {"steps": 2})


def write_store(folder, changed=None):
    frames = np.random.default_rng(0).normal(size=(7, 8, 12))
    if changed is not None:
        frames[changed] *= -1
    write_features(Path(folder, "features.h5"), [f"v{n}" for n in range(7)], from_arrays(frames))


def edit(monkeypatch, module, addition):
    monkeypatch.setitem(keys.CODE_SOURCES, module, keys.CODE_SOURCES[module] + addition)


def test_changed_features_are_measured_or_trained_again(config, tmp_path, caplog):
    root = tmp_path / "runs"
    (run,) = jobs.train_all([config], root)
    first = jobs.outcome(run, root)
    write_store(config.data.folder, changed=6)  # only the test video
    assert jobs.train_all([config], root) == [run]
    assert jobs.outcome(run, root).records != first.records
    write_store(config.data.folder, changed=3)
    assert jobs.train_all([config], root) != [run]
    assert "since the data changed (train, val)" in caplog.text


def test_code_counts_and_prose_does_not(config, tmp_path, monkeypatch, caplog):
    root = tmp_path / "runs"
    runs = jobs.train_all([config], root)
    edit(monkeypatch, "stvqa.transtr.topk", b"\n# A remark.\n")
    for unused in ("stvqa.samnet.cell", "stvqa.baselines.vgt", "stvqa.report.plots"):
        edit(monkeypatch, unused, b"\nx = 1\n")
    assert jobs.train_all([config], root) == runs
    edit(monkeypatch, "stvqa.transtr.topk", b"\nx = 1\n")
    assert jobs.train_all([config], root) != runs
    assert "since the code changed (stvqa.transtr.topk)" in caplog.text


def test_a_changed_scorer_measures_again(config, tmp_path, monkeypatch):
    root = tmp_path / "runs"
    (run,) = jobs.train_all([config], root)
    first = jobs.outcome(run, root)
    evaluate = api.evaluate
    monkeypatch.setattr(api, "evaluate", lambda *a, **k: evaluate(*a, **k) | {"accuracy": -1})
    assert jobs.outcome(run, root) == first
    edit(monkeypatch, "stvqa.evaluation.accuracy", b"\nx = 1\n")
    assert jobs.outcome(run, root).scores["accuracy"] == -1


def test_a_moved_project_keeps_its_runs(config, tmp_path, monkeypatch):
    (run,) = jobs.train_all([config], tmp_path / "runs")
    for name in ("data", "runs"):
        shutil.move(tmp_path / name, tmp_path / "moved" / name)
    monkeypatch.setattr(jobs, "fit", None)
    config = replace(config, data=replace(config.data, folder=str(tmp_path / "moved/data")))
    assert jobs.train_all([config], tmp_path / "moved/runs")[0].name == run.name


NOTEBOOK = """
from dataclasses import dataclass
from stvqa.transtr.rationalization import Selector

@dataclass(frozen=True)
class Mine(Selector):

    def choose(self, scores, k, training):
        return super().choose(scores * {factor}, k, training)
"""


@pytest.mark.parametrize("has_file", [False, True])
def test_a_users_own_code_counts(tmp_path, monkeypatch, has_file):
    def key(factor=2):
        source = NOTEBOOK.format(factor=factor)
        module = ModuleType("mine")
        if has_file:
            module.__file__ = str(tmp_path / "mine.py")
            Path(module.__file__).write_text(source)
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(source, vars(module))
        return keys.code_key(module.Mine(), [])

    assert key() == key() != key(factor=3)
    assert "stvqa.transtr.topk" in key()


def test_settings_at_their_defaults_are_in_the_key(tmp_path):
    key = keys.run_key(preset("coglong"), tmp_path)
    assert key["settings"]["model.k_frames"] == type(preset("coglong").model).k_frames
    other = keys.run_key(preset("coglong", {"k_frames": 8}), tmp_path)
    assert "model.k_frames is 8, not 5" in keys.why_new(other, [key])
