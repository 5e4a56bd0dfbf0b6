"""A run knows its data: after a move, by its content, and when another run starts from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from spelling import write_encoder

from stvqa.api import evaluate, explore, train
from stvqa.data.sources import DatasetFiles
from stvqa.data.store import from_arrays, write_features
from stvqa.errors import InputError
from stvqa.training.export import export_run
from stvqa.training.presets import preset
from stvqa.training.runs import open_run

PAUSE = {"minutes": 1e-9}


def write_store(file, edit=None, **encoders):
    rng = np.random.default_rng(1)
    arrays = {
        "frames": rng.normal(size=(6, 8, 12)),
        "objects": rng.normal(size=(6, 8, 3, 10)),
        "boxes": rng.random((6, 8, 3, 4)),
    }
    if edit:
        arrays[edit][2, 5] /= 2
    write_features(file, [f"v{n}" for n in range(6)], from_arrays(**arrays), **encoders)


@pytest.fixture
def project(own_data, tmp_path, monkeypatch):
    """The working folder of a project with its data in the usual place."""
    shutil.move(own_data.pop("folder"), tmp_path / "first/data/custom")
    monkeypatch.chdir(tmp_path / "first")
    return tmp_path / "first"


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_reads_its_own_files(project, own_data, carry, monkeypatch):
    train("custom", "runs/mine", own_data | PAUSE)
    second = Path(carry(project, project.parent / "elsewhere [2]/second"))
    monkeypatch.chdir(second)
    table = Path("data/custom/test.csv")
    table.write_text("\n".join(table.read_text().splitlines()[:4]))
    assert train("custom", "runs/mine", own_data)["finished"]
    monkeypatch.chdir(second.parent)
    assert evaluate(second / "runs/mine")["count"] == 3
    assert len(explore(second / "runs/mine").slides) == 3


def test_a_run_that_moves_alone_keeps_its_data_and_can_be_given_other(project, own_data):
    train("custom", "runs/mine", own_data | PAUSE)
    run = Path(shutil.move("runs/mine", project.parent / "archive/2/mine"))
    assert evaluate(run)["count"] == 13
    data = shutil.move("data/custom", project.parent / "disk")
    assert train("custom", run, own_data | {"folder": data})["finished"]
    assert evaluate(run)["count"] == 13


@pytest.mark.parametrize("name", ["custom", "custom-paper"])
def test_local_encoders_move_with_the_project(project, own_data, monkeypatch, name):
    write_encoder(project / "encoders/text")
    write_encoder(project / "encoders/frames")
    write_store("data/custom/features.h5", frame_encoder=str(project / "encoders/frames"))
    own_data["encoder"] = str(project / "encoders/text")
    train(name, "runs/mine", own_data | PAUSE)
    second = Path(shutil.move(project, project.parent / "second"))
    monkeypatch.chdir(second)
    own_data["encoder"] = str(second / "encoders/text")
    assert train(name, "runs/mine", own_data)["finished"]
    run = open_run("runs/mine")
    assert run.config.text.encoder == str(second / "encoders/text")
    assert run.task.spec.info.frame_encoder == str(second / "encoders/frames")

    copy = export_run("runs/mine", "shared")
    for file in filter(Path.is_file, copy.rglob("*")):
        assert project.parent.name.encode() not in file.read_bytes(), file
    shutil.copytree("encoders/text", "text")
    assert evaluate(copy)["accuracy"] == evaluate("runs/mine")["accuracy"]


@pytest.mark.parametrize("field", ["frames", "objects", "boxes"])
def test_one_changed_row_of_features_is_other_data(project, own_data, field):
    write_store("data/custom/features.h5")
    train("custom", "runs/mine", own_data | PAUSE)
    write_store("data/custom/features.h5", edit=field)
    with pytest.raises(InputError, match="data has changed"):
        train("custom", "runs/mine", own_data)


def test_simulated_features_have_a_fingerprint_too():
    def fingerprint(seed):
        config = preset("coglong", {"data.train": 8, "data.val": 4, "videos.seed": seed})
        return config.task().prepare(torch.device("cpu"))[1]

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)


def test_an_export_is_small_holds_no_path_and_replaces_nothing(project, own_data):
    train("custom", "runs/first", own_data)
    train("custom", "runs/mine", own_data | {"start_from": project / "runs/first"})
    copy = export_run("runs/mine", project.parent / "shared")
    config = open_run(copy).config
    assert config.data == DatasetFiles() and config.training.start_from == "first"
    others = [f for f in copy.rglob("*") if f.is_file() and f.suffix != ".safetensors"]
    assert sum(file.stat().st_size for file in others) < 6000
    assert not any(project.parent.name.encode() in file.read_bytes() for file in others)
    assert len({file.stat().st_mode for file in copy.rglob("*.*")}) == 1
    for taken in ("runs/first", "runs/mine", "data/custom", "data/custom/test.csv"):
        with pytest.raises(InputError, match="in use"):
            export_run("runs/mine", taken)


def test_an_export_keeps_the_settings_of_generated_data(tmp_path):
    copy = export_run("samnet-hard", tmp_path / "copy")
    assert open_run(copy).config == open_run("samnet-hard").config


def write_open_ended(file, answers):
    rows = [f"v{n % 6},what is the {answer}ish thing,{answer}" for n, answer in enumerate(answers)]
    Path(file).write_text("\n".join(["video,question,answer", *rows]))


@pytest.mark.parametrize("name", ["custom", "custom-paper"])
def test_start_from_maps_answers_and_words_by_their_text(project, own_data, name):
    for split in ("train", "val", "test"):
        write_open_ended(f"data/custom/{split}.csv", ["owl"] * 7 + ["cat"] * 6 + ["dog"] * 5)
    train(name, "runs/first", own_data | {"epochs": 25, "lr": 0.01, "text_lr": 0.01})
    assert evaluate("runs/first")["accuracy"] == 100
    write_open_ended("more.csv", ["dog"] * 8 + ["cat"] * 7 + ["owl"] * 6 + ["ant"])
    again = {"data.train": "more.csv", "start_from": "runs/first", "steps": 1, "lr": 1e-9}
    train(name, "runs/second", own_data | again)
    assert open_run("runs/second").task.spec.answers == ("dog", "cat", "owl", "ant")
    assert evaluate("runs/second")["accuracy"] == 100
    with pytest.raises(InputError, match="is another model"):
        train(name, "runs/third", own_data | again | {"width": 32})


@pytest.mark.parametrize("questions, videos", [(7, 6), (120, 6)])
def test_too_little_validation_data_keeps_the_last_weights(project, own_data, questions, videos):
    rows = [f"v{n % videos},what is thing {n},{n % 3},a cat,a dog,bird" for n in range(questions)]
    Path("data/custom/val.csv").write_text("\n".join(["video,question,answer,a0,a1,a2", *rows]))
    summary = train("custom", "run", own_data | {"epochs": 8, "lr": 0.03, "plateau": 0.1})
    assert summary["best_step"] == 40 and "last weights were kept" in summary["notes"][0]
    state = torch.load("run/state.pt", weights_only=True)
    torch.testing.assert_close(open_run("run").model().state_dict(), state["model"])
    assert state["position"]["lr_scale"] == 1
    assert json.loads(Path("run/summary.json").read_text())["notes"] == summary["notes"]


def test_text_that_the_encoder_cannot_read_is_refused(project, own_data):
    write_encoder(project / "encoder")
    own_data |= {"encoder": "encoder", "steps": 1}
    train("custom", "runs/english", own_data)
    Path("thai.csv").write_text("video,question,answer,a0,a1\nv0,หมาไล่อะไร,0,แมว,นก", "utf-8")
    with pytest.raises(InputError, match="unknown tokens.*multilingual"):
        evaluate("runs/english", "thai.csv")
    with pytest.raises(InputError, match="unknown tokens.*multilingual"):
        train("custom", "runs/thai", own_data | {"data.train": "thai.csv"})


def test_a_tie_does_not_favour_the_first_option(project, own_data):
    train("custom-paper", "run", own_data | {"steps": 1})  # all new words are alike to it
    chosen = []
    for options in (["yak", "gnu"], ["gnu", "yak"]):
        rows = [f"v0,what is thing {n},0,{','.join(options)}" for n in range(40)]
        Path("new.csv").write_text("\n".join(["video,question,answer,a0,a1", *rows]))
        records = json.loads(Path(evaluate("run", "new.csv")["predictions"]).read_text())
        chosen.append([options[record["prediction"]] for record in records.values()])
    assert chosen[0] == chosen[1] and set(chosen[0]) == {"yak", "gnu"}
