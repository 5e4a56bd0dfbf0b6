"""Run folders of every format version stay whole: they answer as they did, and they resume."""

import json
import shutil
from pathlib import Path

import pytest

from stvqa.api import evaluate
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
