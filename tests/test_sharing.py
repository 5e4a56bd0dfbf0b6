"""An export holds no path, and a run on the Hub opens without being written to."""

import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from spelling import write_encoder

import stvqa
from stvqa.api import evaluate, export, train
from stvqa.errors import InputError
from stvqa.training.hub import fetch_run


def names(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.fixture
def run(own_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_encoder(tmp_path / "encoder")
    settings = own_data | {"encoder": str(tmp_path / "encoder"), "epochs": 1}
    train("custom-paper", "runs/mine", settings, progress=False)
    return tmp_path / "runs/mine"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, whose repositories are the folders under `tmp_path/hub`."""
    requests = []

    def snapshot_download(repo_id, *, revision, allow_patterns):
        requests.append((repo_id, revision))
        source = tmp_path / "hub" / repo_id
        if not source.is_dir():
            raise LocalEntryNotFoundError(repo_id)
        snapshot = tmp_path / "cache" / repo_id
        for name in names(source):
            if any(fnmatchcase(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, snapshot / name)
        return str(snapshot)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return requests


def test_no_exported_file_holds_a_path_and_the_answers_stay(run, own_data, tmp_path, command):
    scores = evaluate(run)
    (run / "scores.json").write_text(json.dumps({"test": scores}))
    recorded = {"name_or_path": str(tmp_path / "encoder"), "note": "/usr"}
    for name in ("config.json", "tokenizer_config.json"):  # as some releases of transformers do
        edit_json(run / "assets/text" / name, lambda config: config | recorded)
    edit_json(run / "summary.json", lambda summary: summary | {"log": rf"C:\{tmp_path.name}\a"})
    result = json.loads(command("export", run, "--out", "shared", "--json")[1])
    assert set(result["files"]) == names(Path("shared")) and "state.pt" not in result["files"]
    for name in result["files"]:
        assert tmp_path.name.encode() not in Path("shared", name).read_bytes(), name
    assert json.loads(Path("shared/assets/text/config.json").read_text())["note"] == "/usr"
    shutil.rmtree("encoder")
    again = evaluate("shared", changes={"folder": own_data["folder"]})
    assert Path(again["predictions"]).read_text() == Path(scores["predictions"]).read_text()


def test_a_hub_run_comes_without_code_and_is_not_written_to(run, hub, own_data):
    exported = export(run, "hub/someone/model")["files"]
    for name in ("state.pt", "plugin.py", "assets/text/modeling.py", "assets/weights.bin"):
        Path("hub/someone/model", name).touch()
    folder = fetch_run("someone/model@v1")
    assert hub == [("someone/model", "v1")] and names(folder) == set(exported)
    scores = evaluate("someone/model@v1", changes={"folder": own_data["folder"]})
    assert scores["accuracy"] == evaluate(run)["accuracy"] and names(folder) == set(exported)
    assert stvqa.load("someone/model@v1").run.folder == folder


def test_a_mistyped_path_names_both_readings(hub):
    Path("mine/empty").mkdir(parents=True)
    for name in ("samnet-hard", "a/b/c", "./a/b", "/a/b", "../b", "mine/empty", Path("a/b")):
        assert fetch_run(name) is None
    for name in ("runs/typo", "mine/typo"):
        with pytest.raises(InputError, match=f"no run folder {name}.*{name}@main.*Hub"):
            fetch_run(name)
    assert not hub
    for name in ("runs/typo@main", "nobody/nothing"):
        with pytest.raises(InputError, match=f"no run folder {name}.*Hub did not give"):
            fetch_run(name)
    Path("hub/someone/other").mkdir(parents=True)
    with pytest.raises(InputError, match="has no run.json"):
        fetch_run("someone/other")
