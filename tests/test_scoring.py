import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stvqa.data.examples import Example
from stvqa.errors import InputError
from stvqa.evaluation.accuracy import grade, score_examples
from stvqa.evaluation.grounding import overlap, span_from_frames
from stvqa.evaluation.groups import read_video_meta, split_accuracy, top_share_accuracy
from stvqa.evaluation.intervals import clustered_interval, paired_test
from stvqa.evaluation.scoring import load_predictions, score

NEXT = """video,qid,type,question,answer,a0,a1,a2
1,0,CW,why,x,x,y,z
1,1,TP,before,y,x,y,y
2,0,TN,after,z,x,y,z
2,1,DC,count,x,x,y,z"""
OPEN = (
    "video,qid,question,answer\n1,0,who,dog\n1,1,who,dog\n2,2,what,okra\n2,3,what,yam\n2,4,how,up"
)
TRUTH = {"1": {"duration": 30, "location": {"0": [[0, 4], [10, 20]], "1": [[-0.1, 6]]}}}


def records(*pairs, keys=("1_0", "1_1", "2_0", "2_1")):
    return {k: {"prediction": p, "answer": a} for k, (p, a) in zip(keys, pairs, strict=False)}


@pytest.fixture
def scored(tmp_path):
    def scored(predictions, dataset, annotations=None, spans=None, truth=None):
        def saved(name, value):
            if value is not None:
                (tmp_path / name).write_text(value if isinstance(value, str) else json.dumps(value))
                return tmp_path / name

        files = saved("a.csv", annotations), saved("s.json", spans), saved("t.json", truth)
        return score(saved("p.json", predictions), dataset, *files)

    return scored


def test_nextqa_types_and_twin_options(scored):
    result = scored(records((0, 0), (1, 2), (2, 2), (0, 0)), "nextqa", NEXT)
    assert (result["accuracy"], result["count"]) == (75, 4)
    assert result["by_type"] == {"C": 100, "T": 50, "D": 100, "CW": 100, "DC": 100, "TN": 50}
    assert scored({"1_0": 0, "1_1": 1.0, "2_0": "Z", "2_1": "0"}, "nextqa", NEXT)["accuracy"] == 100
    assert grade([Example("k", "v", "q", ("y", "y"), 0)], {"k": 1}) == [True]


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (records((0, 0), (1, 1), (2, 2)), "no prediction for 1 of the 4.*2_1"),
        (records((0, 0), (1, 1), (2, 1), (0, 0)), "answers of 2_0 disagree"),
        (records((0, 0), (1, 1), (3, 2), (0, 0)), "2_0: 3 names no option"),
        (records((0, 0), (1, 1), (None, 2), (0, 0)), "2_0 needs"),
        (records((0, 0), (1, 1), (0.5, 2), (0, 0)), "neither"),
        (records((0, 0), (1, 1), (2, 2), (0, 0)) | {"3_0": 1}, "lacks 3_0"),
        ('{"1_0": 0, "1_0": 1}', "repeated key 1_0"),
        ('{"1_0": ', "not valid JSON"),
        ([0, 1], "JSON map"),
    ],
)
def test_bad_predictions_are_refused(scored, predictions, message):
    with pytest.raises(InputError, match=f"p.json.*{message}"):
        scored(predictions, "nextqa", NEXT)


def test_unlabelled_and_missing_are_never_scored(scored):
    with pytest.raises(InputError, match="No answer is known for 1_0"):
        scored(records((0, -1)), "nextqa")
    with pytest.raises(InputError, match="1 of 1 questions have no prediction"):
        score_examples([Example("k", "v", "q", answer="a")], {})
    assert "not comparable" in scored(records((0, 0)), "nextqa")["notes"][1]


@pytest.mark.parametrize("unknown", [-1, 0])
def test_vocabulary_indices(scored, unknown):
    pairs = [(5, 5), (7, 5), (unknown, unknown), (5, unknown), (7, 7)]
    assert scored(records(*pairs, keys="01234"), "msvd", OPEN)["accuracy"] == 40
    assert (
        scored(records(*[map(str, p) for p in pairs], keys="01234"), "msvd", OPEN)["accuracy"] == 40
    )
    with pytest.raises(InputError, match="4 predicts a text"):
        scored(records(*pairs[:4], ("n/a", 7), keys="01234"), "msvd", OPEN)
    if unknown == -1:
        assert scored(records(*pairs, keys="01234"), "msvd")["accuracy"] == 40
    with pytest.raises(InputError, match="disagree"):
        scored(records(*pairs[:4], (5, 5), keys="01234"), "msvd", OPEN)


def test_open_ended_text(scored):
    pairs = [("Dog", "dog"), ("up", "dog"), ("okra", "okra"), ("dog", "yam"), ("up", "up")]
    assert scored(records(*pairs, keys="01234"), "msvd", OPEN)["by_type"] == {
        "how": 100,
        "what": 50,
        "who": 50,
    }
    assert scored(records(*pairs, keys="01234"), "msvd")["accuracy"] == 60
    with pytest.raises(InputError, match="not an index"):
        scored(dict.fromkeys("01234", 5), "msvd", OPEN)


@pytest.mark.parametrize("suffixes", ["d e p pr c cr", "0 1 2 3 4 5"])
def test_causalvid_in_any_order(scored, suffixes):
    keys = [f"-a_b_{suffix}" for suffix in suffixes.split()]
    entries = list(records(*[(p, 1) for p in (1, 0, 1, 0, 1, 1)], keys=keys).items())
    assert scored(dict(entries[::-1]), "causalvid")["accuracy"] == 50
    with pytest.raises(InputError, match="missing: -a_b_d"):
        scored(dict(entries[1:]), "causalvid")


def test_grounding(scored):
    predictions, spans = records((0, 0), (0, 1), (2, 2)), {"1_0": [15, 25], "1_1": [6, 6]}
    result = scored(predictions, "nextgqa", None, spans, TRUTH)
    assert (result["count"], result["accuracy"]) == (2, 50)
    got = [result["grounding"][name] for name in ("Acc@GQA", "mIoP", "mIoU")]
    assert got == pytest.approx([50, 75, 100 / 6])
    assert [floor["Acc@GQA"] for floor in result["floors"].values()] == [50, 50, 0]
    for bad, message in [
        ({"1_0": [1, 2]}, "no predicted span: 1_1"),
        ({"1_0": [2, 1]}, "not a span"),
    ]:
        with pytest.raises(InputError, match=message):
            scored(predictions, "nextgqa", None, bad, TRUTH)


spans = st.lists(st.integers(0, 30), min_size=2, max_size=2, unique=True).map(sorted)


@given(spans, st.lists(spans, min_size=1))
def test_overlap_equals_counting_seconds(span, truths):
    mine, theirs = set(range(*span)), [set(range(*truth)) for truth in truths]
    iop = max(len(mine & true) / len(mine) for true in theirs)
    assert overlap(span, truths) == (iop, max(len(mine & t) / len(mine | t) for t in theirs))


@given(st.lists(st.integers(0, 15), min_size=1))
def test_a_span_covers_only_chosen_clips(clips):
    start, end = span_from_frames(np.array(clips) + 0.5, np.ones(len(clips)), 16)
    assert start < end and set(range(int(start), int(end))) <= set(clips)


def test_the_interval_matches_the_standard_error():
    right = np.arange(400) % 2
    assert clustered_interval(right.repeat(5), np.arange(400).repeat(5)) == pytest.approx(
        [45.1, 54.9], abs=0.5
    )
    assert clustered_interval([1, 0], ["v", "v"]) == [0, 100]


def test_the_paired_test_counts_videos_not_questions():
    result = paired_test(np.ones(300), np.zeros(300), np.arange(300) % 3)
    assert (result.difference, result.p_value) == pytest.approx((100, 2 / 2**3), abs=0.03)


def test_groups(tmp_path):
    (path := tmp_path / "meta.csv").write_text("video,frame_count,fps\na,800,10\nb,2997,\nc,,")
    seconds = read_video_meta(path).seconds
    assert seconds == pytest.approx({"a": 80, "b": 100})
    right, videos = [1, 0, 1, 1, 0], "aabbc"
    split = split_accuracy(right, list(videos), seconds, 80)
    assert (split["difference"], split["unmeasured"]) == (50, 1)
    assert [r["accuracy"] for r in top_share_accuracy(right, list(videos), seconds, (100, 10))] == [
        75,
        100,
    ]


def test_scoring_imports_nothing_heavy():
    code = "import sys, stvqa.evaluation.scoring; print({'torch', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "annotations", "expected"),
    [
        ("nextqa_test_TranSTR", "nextqa/official/test.csv", [61.52, 59.66, 60.18, 70.04]),
        ("nextqa_test_TranSTR", "nextqa/covgt_form/test.csv", [61.52, 59.66, 60.18, 70.04]),
        ("nextqa_test_VGT_cmu", "nextqa/official/test.csv", [55.70, 52.78, 54.54, 67.26]),
        ("nextqa_val_HGA", "nextqa/official/val.csv", [49.74, 46.26, 50.74, 59.33]),
        ("nextqa_val_HGA", None, [49.74]),
        ("msvd_test_TranSTR", "msvd/hqga_form/test.csv", [47.15]),
        ("msvd_test_TranSTR", None, [47.15]),
        (
            "causalvid_test_TranSTR",
            None,
            [62.18, 73.64, 75.83, 65.11, 65.00, 48.94, 68.59, 65.26, 50.32],
        ),
    ],
)
def test_released_predictions(reference, name, annotations, expected):
    file = reference / "predictions" / f"{name}.json"
    result = score(file, name.split("_")[0], annotations and reference / annotations)
    values = [result["accuracy"], *result["by_type"].values()]
    assert [round(value, 2) for value in values[: len(expected)]] == expected


def test_released_grounding_and_floors(reference):
    model, gqa = reference / "predictions/nextgqa_cra_frozenbilm", reference / "nextgqa"
    result = score(
        model / "val-res.json",
        "nextgqa",
        gqa / "val.csv",
        model / "val-spans.json",
        gqa / "gsub_val.json",
    )
    values = list(result["grounding"].values())[:7]
    assert [round(value, 1) for value in values] == [15.6, 22.1, 25.6, 21.0, 7.8, 10.5, 4.3]
    floors = score(
        model.parent / "nextqa_test_TranSTR.json", "nextgqa", true_spans=gqa / "gsub_test.json"
    )["floors"]
    values = [[round(f[name], 1) for name in ("Acc@GQA", "mIoP", "mIoU")] for f in floors.values()]
    assert values == [[14.7, 24.0, 0], [10.9, 23.4, 16.7], [5.5, 21.1, 21.1]]


@pytest.mark.parametrize(
    ("model", "expected"), [("TranSTR", [61.42, 62.35]), ("VGT_cmu", [55.84, 54.59])]
)
def test_released_predictions_by_length(reference, model, expected):
    examples, chosen = load_predictions(
        reference / f"predictions/nextqa_test_{model}.json", "nextqa"
    )
    seconds = read_video_meta(reference / "nextqa/video_meta.csv").seconds
    split = split_accuracy(
        grade(examples, chosen, "nextqa"), [e.video for e in examples], seconds, 80
    )
    assert [round(split[side]["accuracy"], 2) for side in ("at_most", "above")] == expected
    assert split["above"]["count"] == 980 and split["interval"][0] < 0 < split["interval"][1]
