"""`stvqa compare` pairs the right answers, and reads and writes no prediction file."""

import json
from pathlib import Path

import pytest

from stvqa.api import compare, evaluate, train
from stvqa.errors import InputError
from stvqa.report.comparing import compare_grades
from stvqa.training.export import export_run
from stvqa.training.grading import Grades, PosedQuestion, grader_for
from stvqa.training.presets import preset


@pytest.fixture
def runs(own_data, monkeypatch):
    monkeypatch.chdir(own_data["folder"])
    train("custom", "base", own_data, progress=False)
    train("custom", "other", own_data | {"seed": 1, "k_frames": 1}, progress=False)
    return "base", "other"


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_scores_and_flips_are_those_of_evaluate_and_no_file_is_touched(runs, command):
    scores = [evaluate(run) for run in runs]
    before, after = (json.loads(Path(each["predictions"]).read_text()) for each in scores)
    Path(scores[1]["predictions"]).write_text(json.dumps(before))  # stale
    stored = files()
    result = json.loads(command("compare", *runs, "--json")[1])
    assert files() == stored
    for row, expected in zip(result["runs"], scores, strict=True):
        assert (row["accuracy"], row["interval"]) == (expected["accuracy"], expected["interval"])
    assert result["changed_settings"] == {
        "model.k_frames": {"base": 3, "other": 1},
        "training.seed": {"base": 0, "other": 1},
    }
    options = ["a cat", "a dog", "bird"]
    flips = {}
    for key, old in before.items():
        said = old["prediction"], after[key]["prediction"]
        if said.count(old["answer"]) == 1:
            flip = "lost" if said[0] == old["answer"] else "gained"
            flips[key] = (flip, options[said[0]], options[said[1]])
    found = {row["key"]: (row["flip"], row["before"], row["after"]) for row in result["flipped"]}
    assert flips and found == flips
    assert "p (videos)" in command("compare", *runs)[1]


def test_a_run_equals_its_export(runs):
    result = compare("base", export_run("base", "copy"), changes={"folder": "."})
    assert result.scores["p (videos)"][1] == 1 and result.flips.empty
    assert list(result.settings["setting"]) == ["data.folder"]


def test_other_questions_and_slips_are_refused(runs, own_data):
    text = Path("test.csv").read_text()
    Path("edited.csv").write_text(text.replace("thing 4", "thing four"))
    Path("blank.csv").write_text("video,question,a0,a1\nv0,what,x,y")
    train("custom", "edited", own_data | {"data.test": "edited.csv"}, progress=False)
    with pytest.raises(InputError, match="base and edited have different questions.*v4_0"):
        compare("base", "edited")
    assert compare("base", "edited", data="test.csv").count == 13
    with pytest.raises(InputError, match="no answers"):
        compare(*runs, data="blank.csv")
    with pytest.raises(InputError, match="at least two"):
        compare("base")
    with pytest.raises(InputError, match="twice"):
        compare("base", "base")


def test_rows_in_another_order_are_paired_and_text_stays_text():
    questions = {key: PosedQuestion(key, "<b>$x$", (), "yes") for key in "abc"}

    def grades(correct):
        return Grades(dict.fromkeys(correct, "<b>"), correct, [*correct], [*correct.values()])

    runs = {
        "first": grades({"a": True, "b": False, "c": False}),
        "shuffled": grades({"c": False, "b": False, "a": True}),
        "<b>better": grades({"c": True, "b": False, "a": True}),
    }
    result = compare_grades("test", questions, runs, dict.fromkeys(runs, {}), ["<b>note"])
    assert result.runs[1]["p_value"] == 1 and result.runs[1]["difference_interval"][0] > -71
    assert list(result.flips["key"]) == ["c"]
    page = result._repr_html_()
    assert page.count("<b>") == page.count("</b>") == 2 and "&lt;b&gt;$x$" in page


def test_shipped_cog_runs_are_compared_on_one_variant():
    runs = "samnet-canonical", "samnet-hard"
    few = {"test_per_family": 4}
    with pytest.raises(InputError, match="different questions"):
        compare(*runs, changes=few)
    result = compare(*runs, data="hard", changes=few)
    assert result.runs[0]["accuracy"] == pytest.approx(evaluate(runs[0], "hard", few)["accuracy"])
    assert result.changed_settings["data.variant"][runs[1]] == "hard"
    right = [row["after" if row["flip"] == "gained" else "before"] for row in result.flipped]
    assert right and right == list(result.flips["answer"])


def test_a_place_that_is_near_enough_is_marked_right():
    grader = grader_for(preset("cog-model").task(), "test")
    record = {"family": "Go", "length": 4, "frames": [0, 2], "answer": [[0.5, 0.5]] * 2}
    grades = grader.grade({"7": record | {"prediction": [[0.55, 0.5], [0.9, 0.5]]}})
    assert grades.correct == {"7_0": True, "7_2": False} and grades.said["7_0"] == "(550, 500)"
