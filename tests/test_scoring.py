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
from stvqa.evaluation.grounding import overlap, read_spans, read_true_spans, span_from_frames
from stvqa.evaluation.groups import read_video_meta, split_accuracy, top_share_accuracy
from stvqa.evaluation.intervals import clustered_interval, paired_test
from stvqa.evaluation.replies import reply_letter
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
    predictions = records((0, 0), (0, 1), (2, 2))
    spans = {"1_0": [15, 25], "1_1": [6, 6]}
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
    mine = set(range(*span))
    theirs = [set(range(*truth)) for truth in truths]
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
    (path := tmp_path / "meta.csv").write_text(
        "video,frame_count,fps\na,800,10\nb,2997,29.97\nc,9,"
    )
    seconds = read_video_meta(path).seconds
    assert seconds == pytest.approx({"a": 80, "b": 100})
    right = [1, 0, 1, 1, 0]
    videos = "aabbc"
    split = split_accuracy(right, list(videos), seconds, 80)
    assert (split["difference"], split["unmeasured"]) == (50, 1)
    assert [r["accuracy"] for r in top_share_accuracy(right, list(videos), seconds, (100, 10))] == [
        75,
        100,
    ]


def test_scoring_imports_nothing_heavy():
    code = (
        "import sys, stvqa.evaluation.scoring; print({'torch', 'pandas', 'av'} & set(sys.modules))"
    )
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
    model = reference / "predictions/nextgqa_cra_frozenbilm"
    gqa = reference / "nextgqa"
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
    assert "7964565242" not in seconds  # its frame rate is not known
    seconds["7964565242"] = 1138 / 29.97
    split = split_accuracy(
        grade(examples, chosen, "nextqa"), [e.video for e in examples], seconds, 80
    )
    assert [round(split[side]["accuracy"], 2) for side in ("at_most", "above")] == expected
    assert split["above"]["count"] == 980 and split["interval"][0] < 0 < split["interval"][1]


LETTERED = """video,question_id,question,answer,A,B,C
a,k1,q,A,red,blue,green
b,k2,q,B,red,blue,green
c,k3,q,B,blue,red,green
d,k4,q,C,red,blue,green"""
KEYS = ["k1", "k2", "k3", "k4"]
REPLIES = ["A.", "The answer is (B).", "b", "I cannot tell"]
LOG = [
    {"doc_id": row, "target": target, "filtered_resps": [reply]}
    for row, (target, reply) in enumerate(zip("ABBC", REPLIES, strict=True))
]
REPLY_FORMS = {
    "letters": dict(zip(KEYS, REPLIES, strict=True)),
    "gave up": {"a_k1": 0, "b_k2": 1, "c_k3": 1, "d_k4": -1},
    "by video": {"a": 0, "b": 1, "c": 1, "d": 0},
    "submission": [{"question_id": k, "answer": r} for k, r in zip(KEYS, REPLIES, strict=True)],
    "rows": [
        {"id": k, "pred": p} for k, p in zip(KEYS, ["red", "blue", "red", "red"], strict=True)
    ],
    "log": "\n".join(map(json.dumps, LOG[::-1])),
    "wrapped log": {"args": {}, "logs": LOG},
    "log with ids": [
        line | {"doc_id": 9 - row, "score": {"question_id": KEYS[row], "pred_answer": "ABBA"[row]}}
        for row, line in enumerate(LOG)
    ],
}


@pytest.mark.parametrize("form", REPLY_FORMS)
def test_replies_in_the_fields_forms(scored, form):
    assert scored(REPLY_FORMS[form], "custom", LETTERED)["accuracy"] == 75


def test_letters_need_no_annotations(scored):
    result = scored(LOG, "custom")
    assert (result["accuracy"], result["task"]) == (75, "multi-choice")
    assert "chance" not in result and "doc_id 3" in result["notes"][-1]
    indexed = [line | {"target": "ABC".index(line["target"])} for line in LOG]
    assert scored(indexed, "custom")["accuracy"] == 75
    with pytest.raises(InputError, match="disagree"):
        scored([line | {"target": "A"} for line in LOG], "custom", LETTERED)
    with pytest.raises(InputError, match="'pink' names no option"):
        scored(dict.fromkeys(KEYS, "pink"), "custom", LETTERED)


def test_quoted_indices_are_read_one_way_throughout(scored):
    annotations = "id,video,question,answer_index,a0,a1\nx,v,q,0,1,2\ny,w,q,1,1,2"
    assert scored({"x": "0", "y": "1"}, "custom", annotations)["accuracy"] == 100
    assert scored({"x": "1", "y": "2"}, "custom", annotations)["accuracy"] == 100


def test_a_score_says_what_it_is(scored):
    result = scored({"k1": 0, "k2": 0, "k3": 0}, "custom", LETTERED.replace("k4,q,C", "k4,q,"))
    assert result["file"].endswith("p.json") and result["annotations"].endswith("a.csv")
    assert (result["dataset"], result["task"]) == ("custom", "multi-choice")
    assert (result["count"], result["unlabelled"]) == (3, 1)
    assert (result["chance"], result["commonest"]) == pytest.approx((100 / 3, 200 / 3))
    causal = scored(records(*[(0, 0)] * 6, keys=[f"v_{n}" for n in range(6)]), "causalvid")
    assert causal["chance"] == pytest.approx((20 + 20 + 4 + 4) / 4)


def test_only_your_own_answers_are_normalised(scored):
    annotations = "video,qid,id,question,answer\n1,0,0,who,Yes.\n2,1,1,how,2.0\n3,2,2,how,-1"
    predictions = {"0": "yes", "1": "two", "2": "1"}
    assert scored(predictions, "custom", annotations)["accuracy"] == pytest.approx(200 / 3)
    assert scored(predictions, "msvd", annotations)["accuracy"] == 0
    counts = "id,video,question,answer\nx,v,how many,3\ny,w,how many,2"
    assert scored({"x": 3, "y": 4}, "custom", counts)["accuracy"] == 50


def test_a_split_column_and_row_order_are_not_passed_over(scored, tmp_path):
    annotations = "video,question,answer,split\na,q,x,train\nb,q,y,test\nb,r,z,test"
    result = scored({"b_0": "y", "b_1": "z"}, "custom", annotations)
    assert (result["split"], result["count"]) == ("test", 2)
    assert "matched by their order" in result["notes"][0]
    with pytest.raises(InputError, match="Name their split"):
        scored({"a_0": "x", "b_0": "y", "b_1": "z"}, "custom", annotations)
    assert score(tmp_path / "p.json", "custom", tmp_path / "a.csv", split="all")["count"] == 3


def test_a_small_perfect_sample_is_not_certain():
    examples = [Example(f"k{n}", f"v{n % 5}#t={n}", "q", answer="x") for n in range(1, 51)]
    scores = score_examples(examples, {example.key: "x" for example in examples})
    assert scores["interval"] == pytest.approx([47.8, 100], abs=0.1)  # five videos, not 50 clips
    assert clustered_interval([0] * 5, range(5)) == pytest.approx([0, 52.2], abs=0.1)


@pytest.mark.parametrize(
    "reply, index",
    [
        ("The answer is B because the kite flies.", 1),
        ("Answer: A since it has wings", 0),
        ("The answer is A dog", None),
        ("The answer is B. I reject option C because it sinks.", 1),
    ],
)
def test_a_stated_letter_may_go_on_with_its_reason(reply, index):
    assert reply_letter(reply) == index


def test_spans_and_lengths_are_found_below_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "spans.json").write_text('{"1_0": [1, 2]}')
    (tmp_path / "true.json").write_text('{"1": {"duration": 9, "location": {"0": [[1, 3]]}}}')
    (tmp_path / "meta.csv").write_text("video,duration\n1,9")
    assert read_spans("~/spans.json") == {"1_0": (1, 2)}
    assert read_true_spans("~/true.json")["1_0"].spans == ((1, 3),)
    assert read_video_meta("~/meta.csv").seconds == {"1": 9}
