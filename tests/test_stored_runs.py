"""Run folders of every format version stay whole: they answer as they did, and they resume."""

import json
import shutil
from pathlib import Path

import pytest

from stvqa.api import evaluate, train
from stvqa.errors import InputError
from stvqa.training.loop import fit
from stvqa.training.overrides import override
from stvqa.training.runs import FORMAT, open_run


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path, monkeypatch):
    """A copy of a run that paused half-way, beside its data."""
    shutil.copytree(Path(__file__).parent / f"fixtures/run_v{request.param}", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    return Path("run")


def test_it_gives_the_answers_and_rationales_that_it_stored(run):
    stored = json.loads((run / "predictions/val.json").read_text())
    again = json.loads(Path(evaluate(run, "val")["predictions"]).read_text())
    assert again.keys() == stored.keys()
    for key, record in stored.items():
        assert again[key] == record | {
            "frame_scores": pytest.approx(record["frame_scores"], abs=2e-4)
        }


MODELS = Path(__file__).parent / "fixtures/models_v1"


@pytest.mark.parametrize("folder", sorted(MODELS.iterdir()), ids=lambda folder: folder.name)
def test_a_released_run_of_each_model_gives_its_stored_answers(folder, tmp_path):
    evaluate(folder, "val", out=tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for key, record in json.loads((folder / "predictions/val.json").read_text()).items():
        if "frame_scores" in record:
            record["frame_scores"] = pytest.approx(record["frame_scores"], abs=2e-4)
        assert again.pop(key) == record
    assert not again


def test_it_resumes(run):
    logged = (run / "metrics.jsonl").read_text()
    summary = fit(override(open_run(run).config, {"minutes": None}), run)
    assert summary["finished"] and (run / "metrics.jsonl").read_text().startswith(logged)


def test_a_newer_format_and_damaged_weights_are_named(run):
    (run / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        open_run(run).model()
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade stvqa"):
        open_run(run)


# What was typed, with version 0.1.0, to train the runs of `fixtures/project_v1`.
TYPED = (
    "encoder=words width=8 heads=2 feed_forward=8 k_frames=2 k_objects=2 samples=8 batch=4 "
    "steps=20 validate_every=10 lr=0.01 precision=fp32"
)
SETTINGS = dict(item.split("=") for item in TYPED.split())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project of format 1, moved from where it was made: a store, and two runs of `custom`."""
    shutil.copytree(Path(__file__).parent / "fixtures/project_v1", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def files_of(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("name", ["finished", "paused"])
def test_a_released_run_answers_as_it_did_and_is_left_as_it_was(project, name):
    run = Path("trained", name)
    before = files_of(project)
    evaluate(run, out=project.parent / "again.json")
    again = json.loads((project.parent / "again.json").read_text())
    for key, record in json.loads((run / "predictions/test.json").read_text()).items():
        scores = pytest.approx(record["frame_scores"], abs=2e-4)
        assert again.pop(key) == record | {"frame_scores": scores}
    assert not again and files_of(project) == before


def test_the_command_that_began_a_released_run_finishes_it(project):
    before = files_of("trained/finished")
    stored = json.loads(Path("trained/finished/summary.json").read_text())
    assert train("custom", "trained/finished", SETTINGS) == stored
    assert files_of("trained/finished") == before
    for _ in range(2):
        assert train("custom", "trained/paused", SETTINGS)["finished"]
    losses = []
    for name in ("paused", "finished"):
        rows = map(json.loads, Path("trained", name, "metrics.jsonl").read_text().splitlines())
        losses.append([row["loss"] for row in rows if "loss" in row])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_released_run_refuses_other_data_and_settings(project):
    with pytest.raises(InputError, match="training.lr is 0.01, not 0.1"):
        train("custom", "trained/paused", SETTINGS | {"lr": 0.1})
    table = Path("data/custom/train.csv")
    table.write_text(table.read_text().replace("sleeps", "eats"))
    with pytest.raises(InputError, match="data has changed"):
        train("custom", "trained/paused", SETTINGS)


def test_a_released_run_tells_a_copy_from_a_namesake(project, tmp_path):
    file = Path("trained/finished/run.json")
    record = json.loads(file.read_text())
    record["settings"]["data"]["folder"] = str(project / "data/custom")
    file.write_text(json.dumps(record))
    copy = shutil.copytree(project, tmp_path / "deeper/copy")
    assert open_run(copy / file.parent).config.data.folder == str(copy / "data/custom")
    file.unlink()  # so the other is no copy, but a run on data outside its own project
    assert open_run(copy / file.parent).config.data.folder == str(project / "data/custom")
