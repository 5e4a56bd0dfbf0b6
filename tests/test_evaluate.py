"""A score says what it is of, and evaluating loses no file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from spelling import write_encoder

from stvqa.api import evaluate, explore, train
from stvqa.data.store import from_arrays, write_features
from stvqa.errors import InputError
from stvqa.layers.attention import attention_map
from stvqa.training.export import export_run
from stvqa.training.loop import Workers
from stvqa.training.runs import open_run
from stvqa.transtr.rationalization import Selector
from stvqa.transtr.relevance import Ranker

NAMES = [f"v{n}" for n in range(6)]


def write_table(file, rows):
    lines = [f"{video},what is it,{answer}" for video, answer in rows]
    Path(file).write_text("\n".join(["video,question,answer", *lines]))


def write_store(file, names=NAMES, seed=0, frames=8, objects=3):
    rng = np.random.default_rng(seed)
    shapes = (6, frames, 12), (6, frames, objects, 10), (6, frames, objects, 4)
    write_features(file, names, from_arrays(*map(rng.random, shapes)))


@pytest.fixture
def settings(own_data, monkeypatch):
    """Open-ended data in the working folder: v0 to v2 train, and v2 to v5 are tested."""
    monkeypatch.chdir(own_data["folder"])
    write_store("features.h5")
    write_table("train.csv", [("v0", "cat"), ("v1", "dog"), ("v2", "cat")])
    write_table("val.csv", [("v3", "cat")])
    write_table("test.csv", [("v2", "cat"), ("v3", "Cat."), ("v4", "dog"), ("v5", "emu")])
    return own_data | {"epochs": 2}


@pytest.fixture
def run(settings):
    train("custom", "run", settings)
    return Path("run")


def test_a_score_names_its_file_floor_leak_and_unknown_answers(run):
    scores = evaluate(run)
    expected = {"file": str(Path("test.csv").absolute()), "split": "test", "task": "open-ended"}
    expected |= {"count": 4, "commonest": 50, "trained_on": 1, "outside_vocabulary": 1}
    assert {key: scores[key] for key in expected} == expected
    leak, vocabulary = scores["notes"]
    assert leak == "1 of the 4 videos were trained on." and "vocabulary" in vocabulary
    assert "notes" not in evaluate(run, "val")


def test_videos_are_known_by_content_and_without_the_training_data(run):
    Path("train.csv").unlink()
    write_store("other.h5", seed=1)
    assert evaluate(run, changes={"features": "other.h5"})["trained_on"] == 0
    write_store("renamed.h5", names=NAMES[::-1])
    assert evaluate(run, changes={"features": "renamed.h5"})["trained_on"] == 3
    assert evaluate(export_run(run, "copy"), changes={"folder": "."})["trained_on"] == 1


def test_a_run_without_the_record_asks_its_training_split_but_an_export_does_not(run):
    (run / "assets/videos.npy").unlink()
    assert evaluate(run)["trained_on"] == 1
    assert "trained_on" not in evaluate(export_run(run, "copy"), changes={"folder": "."})
    Path("train.csv").unlink()
    assert "trained_on" not in evaluate(run)


def test_a_fine_tuned_run_has_seen_what_its_start_saw(run, settings, caplog):
    write_table("more.csv", [("v3", "cat")])
    train("custom", "tuned", settings | {"data.train": "more.csv", "start_from": run})
    assert "1 of the 1 videos of val are in train" in caplog.text
    assert evaluate("tuned")["trained_on"] == 2


def test_a_pause_other_shapes_and_skipped_questions_are_noted(settings):
    train("custom", "run", settings | {"minutes": 1e-9})
    write_store("dense.h5", [*NAMES[:5], "other"], frames=12, objects=1)
    scores = evaluate("run", changes={"features": "dense.h5", "skip_missing": True})
    assert (scores["count"], scores["skipped"]) == (3, 1) and "trained_on" not in scores
    for words in ("unfinished", "have no features", "frames is 12 here", "objects is 1 here"):
        assert words in " ".join(scores["notes"])


def test_a_partly_labelled_file_is_scored_on_its_labelled_rows(run):
    write_table("some.csv", [("v3", "cat"), ("v4", ""), ("v5", "dog")])
    scores = evaluate(run, "some.csv", out="answers.json")
    assert (scores["count"], scores["unlabelled"], scores["split"]) == (2, 1, "all rows")
    assert len(json.loads(Path("answers.json").read_text())) == 3


def test_predictions_are_saved_where_scoring_fails(run):
    truth = {"elsewhere": {"duration": 16, "location": {"0": [[0, 16]]}}}
    Path("spans.json").write_text(json.dumps(truth))
    with pytest.raises(InputError, match="predictions are in answers.json"):
        evaluate(run, true_spans="spans.json", out="answers.json")
    assert len(json.loads(Path("answers.json").read_text())) == 4


def test_a_bad_output_is_refused_before_any_work(run, monkeypatch):
    rows = [{"video": "v3", "question": "what is it", "answer": "cat"}]
    Path("val.csv").unlink()
    for name in ("asked.json", "val.json"):
        Path(name).write_text(json.dumps(rows))
    Path("labels.json").write_text('{"v3_0": 1}')
    Path("link.json").symlink_to("features.h5")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    monkeypatch.setattr(Workers, "predict", None)
    refusals = {
        "stvqa predict": ["test.csv", "answers.csv"],
        "one of the inputs": ["asked.json", "val.json", "link.json", "features.h5"],
        "a file of the run": ["run/run.json", "run/assets/shape.json", "run/predictions/val.json"],
        "must end in .json": ["run/weights.safetensors", "answers.txt"],
        "other than predictions": ["labels.json"],
        "a folder": [".", "run"],
    }
    for message, outputs in refusals.items():
        for out in outputs:
            with pytest.raises(InputError, match=message):
                evaluate(run, "asked.json", out=out)
    with pytest.raises(InputError, match="must end in .html"):
        explore("no such run", out="test.csv")
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_deleted_weights_are_restored_or_truly_reported(run, settings):
    weights = run / "weights.safetensors"
    assert weights.stat().st_mode == (run / "run.json").stat().st_mode
    before = weights.read_bytes()
    weights.unlink()
    with pytest.raises(InputError, match="Repeat its `stvqa train`"):
        evaluate(run)
    assert train("custom", run, settings)["finished"] and weights.read_bytes() == before
    weights.unlink()
    (run / "state.pt").unlink()
    for use in (lambda: evaluate(run), lambda: train("custom", run, settings)):
        with pytest.raises(InputError, match="nothing else in the run holds those weights"):
            use()


def test_damaged_files_of_a_run_are_named(run):
    names = ["run.json", "summary.json", "weights.safetensors"]
    for name in [*names, "assets/shape.json", "assets/words.json", "assets/videos.npy"]:
        for content in ("", "{}", "[1]", "null"):
            copy = Path(shutil.copytree(run, "copy", dirs_exist_ok=True))
            (copy / name).write_text(content)
            with pytest.raises(InputError, match="copy"):
                evaluate(copy)


def test_answers_and_kept_frames_do_not_depend_on_the_machine(settings, monkeypatch):
    train("custom", "run", settings | {"precision": "auto"})
    found = []
    for has_bfloat16 in (False, True):
        for probe in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
            monkeypatch.setattr(f"torch.cpu.{probe}", lambda answer=has_bfloat16: answer)
        records = Path(evaluate("run", device="cpu")["predictions"]).read_text()
        found.append((records, explore("run").page()))
    assert found[0] == found[1] and open_run("run").config.training.precision == "auto"


def test_selection_scores_are_computed_in_float32_under_autocast():
    torch.manual_seed(0)
    tokens = torch.randn(2, 6, 16)
    words = torch.randn(2, 3, 16)
    ranker = Ranker(16, 2, Selector("hard")).eval()

    def scores():
        masks = [torch.ones(x.shape[:2], dtype=torch.bool) for x in (tokens, words)]
        return attention_map(tokens, words, None), ranker(tokens, masks[0], words, masks[1]).scores

    with torch.autocast("cpu", torch.bfloat16):
        narrow = scores()
    torch.testing.assert_close(narrow, scores(), rtol=0, atol=0)


def test_a_damaged_tokenizer_is_named(settings):
    write_encoder("encoder")
    train("custom-paper", "run", settings | {"encoder": "encoder"})
    damage = dict.fromkeys(["config.json", "tokenizer.json"], ("", "[1]", "{}"))
    damage |= {"tokenizer_config.json": ("", "[1]"), "pooling.json": ("",)}
    for name, contents in damage.items():
        for content in contents:
            copy = Path(shutil.copytree("run", "copy", dirs_exist_ok=True))
            (copy / "assets/text" / name).write_text(content)
            with pytest.raises(InputError, match="copy"):
                evaluate(copy)
