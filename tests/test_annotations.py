import csv
import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stvqa.data.annotations import find_annotations, read_annotations
from stvqa.data.examples import Example
from stvqa.errors import InputError

CLEAN = """video,qid,question,answer,type,a0,a1,a2
007,0,Who is left?,1,who,NA,None,null
14012319794,0,How many cafés?,0,count,2,1,
"""
EXPECTED = [
    Example("007_0", "007", "Who is left?", ("NA", "None", "null"), 1, "who"),
    Example("14012319794_0", "14012319794", "How many cafés?", ("2", "1"), 0, "count"),
]
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(text, dataset="custom", name="questions.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return read_annotations(tmp_path / name, dataset, **options)

    return read


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "index": f",{HEADER}\n0,{ROWS[0]}\n1,{ROWS[1]}",
    "case": CLEAN.replace(HEADER, HEADER.upper().replace("VIDEO", "Video ID")),
    "title": "Questions, by video\n\n" + CLEAN,
    "blank": f"\n{HEADER}\n\n{ROWS[0]}\n,,,,,,,\n{ROWS[1]}\n\n",
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "joined": f"{HEADER}\n{ROWS[0]}\n{HEADER}\n{ROWS[1]}",
    "floats": CLEAN.replace("?,1,", "?,1.0,"),
    "text": CLEAN.replace("?,1,", "?,none,").replace("?,0,", "?,2,"),
    "letters": CLEAN.replace("?,1,", "?,B,").replace("?,0,", "?,a,"),
    "lettered": CLEAN.replace("a0,a1,a2", "A,B,C"),
    "from 1": CLEAN.replace("a0,a1,a2", "Option 1,Option 2,Option 3"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    assert read(SAVED[form]) == EXPECTED


@pytest.mark.parametrize("lines", [True, False])
def test_json_reads_like_csv(read, lines):
    records = [
        {"Video": e.video, "question": e.question, "choices": e.options, "answer": e.answer}
        | {"type": e.type}
        for e in EXPECTED
    ]
    text = "\n\n".join(map(json.dumps, records)) if lines else json.dumps(records, indent=1)
    assert read(text, name="q.jsonl" if lines else "q.json") == EXPECTED


words = st.text(
    st.characters(categories=["L", "N", "P"], include_characters=" \t\n"), min_size=1
).map(str.strip)


@given(
    st.lists(st.lists(words.filter(bool), min_size=3, max_size=5), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("any") / "q.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["video", "answer_index", "question", "a0", "a1", "a2", "a3"])
        writer.writerows(["v", 1, *row] for row in rows)
    assert [[e.question, *e.options] for e in read_annotations(path)] == rows


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("video,question,a0,a1\nv,q,x,y", [None]),
        ("video,question,answer,a0,a1\nv,q,-1,x,y\nv,r,,x,y\nv,s,1,x,y", [None, None, 1]),
        ("video,question,answer\nv,q,2013\nv,r,None\nv,s,-1", ["2013", "None", "-1"]),
        ("video,question,answer\nv,q,-1\nv,r,-1", [None, None]),
        ("video,question,answer,a0,a1,a2\nv,q,y,x,y,y", [1]),
        ("video,question,answer_text,a0,a1,a2\nv,q,2,1,2,3", [1]),
        ("video,question,answer_index,a0,a1,a2\nv,q,2,1,2,3", [2]),
        ("video,question,answer,option1,option2\nv,q,2,x,y\nv,r,1,x,y", [1, 0]),
        ("video,question,answer,options\nv,q,y,\"['x', 'y']\"", [1]),
    ],
)
def test_answer_rules(read, text, answers):
    assert [example.answer for example in read(text)] == answers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("clip name,question\nv,q", "columns video and question"),
        ("video,question\n", "no rows"),
        ("video,question,Question\nv,q,r", "two columns"),
        ("video,question,answer\nv,who, and why,me", "line 2: more cells"),
        ('video,question\nv,"who\nw,why', "line 2.*quotation"),
        ("video,question\nv,q\n,r", "line 3: video is empty"),
        ("id,video,question\n1,v,q\n1,w,r", "line 3: the key 1 is also at .*line 2"),
        ("video;question;width;height\nv;q;1.280;720", "line 2: width is '1.280'"),
        ("video,question\n4.01E+09,q", "spreadsheet has rounded"),
        ("video,question,answer,a0,a1,a2\nv,q,2,1,2,3", "line 2.*answer_index"),
        ("video,question,answer,a1,a2,a3\nv,q,1,x,y,z", "from 0 or a number from 1"),
        ("video,question,answer,a0,a1\nv,q,0,x,y\nv,r,2,x,y", "line 3.*index from 0"),
        ("video,question,answer,a0,a1\nv,q,x,x,y\nv,r,z,x,y", "line 3.*option's text"),
        ("video,question,a0,a1,a2\nv,q,x,,z", "blank"),
        ("video,question,a0,a2\nv,q,x,z", "skip"),
        ("video,question,options\nv,q,x or y", "as a list"),
        (f'video,question,options\nv,q,"{list(range(65))}"', "2 to 64 options"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, text, message):
    with pytest.raises(InputError, match=f"questions.csv.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("dataset", "name", "text", "expected"),
    [
        ("msvd", "a.csv", "\tanswer\tid\tquestion\tvideo_id\n0\tdog\t7\twho ran?\t12", "7 12 who"),
        ("msvd", "a.csv", "question,answer,video_id,id,type\nhow many,two,12,7,2", "7 12 how"),
        ("msrvtt", "a.jsonl", '{"answer":800,"question":"what","video_id":"video65"}', "0 65 what"),
        ("nextqa", "a.csv", ",video,question,qid,type\n0,41.0,why,3,cw", "41_3 41 CW"),
        (
            "causalvid",
            "a.csv",
            "video_id,question,type\n-a_b_01_11,q,pr",
            "-a_b_01_11_pr -a_b_01_11 pr",
        ),
    ],
)
def test_keys_and_types_of_public_forms(read, dataset, name, text, expected):
    (example,) = read(text, dataset, name)
    assert [example.key, example.video, example.type] == expected.split()


def test_open_ended_nextqa_may_repeat_a_key(read):
    examples = read("video,qid,question,answer\n1,0,why,a\n1,0,how,b", "nextqa")
    assert [example.key for example in examples] == ["1_0", "1_0#2"]


def test_splits_are_found_by_name_or_by_column(read, tmp_path):
    text = "video,question,split\na,q,train\nb,q,Validation"
    assert [e.video for e in read(text, name="Valid.CSV", split="val")] == ["b"]
    assert find_annotations(tmp_path, "custom", "val").name == "Valid.CSV"
    with pytest.raises(InputError, match="no test.csv.*doc-doc/NExT-QA"):
        find_annotations(tmp_path, "nextqa", "test")


def test_causalvid_folders(tmp_path):
    folder = tmp_path / "QA" / "-v_000001_000011"
    folder.mkdir(parents=True)
    (tmp_path / "split").mkdir()
    (tmp_path / "split" / "valid.pkl").write_bytes(pickle.dumps([folder.name]))
    groups = ["descriptive", "explanatory", "predictive", "counterfactual"]
    text = {g: {"question": g, "answer": list("abcde"), "reason": list("vwxyz")} for g in groups}
    (folder / "text.json").write_text(json.dumps(text))
    assert {e.answer for e in read_annotations(tmp_path, "causalvid", "val")} == {None}
    labels = {g: {"answer": i - 1, "reason": 4} for i, g in enumerate(groups)}
    (folder / "answer.json").write_text(json.dumps(labels))
    examples = read_annotations(tmp_path, "causalvid", "val")
    assert [e.answer for e in examples] == [None, 0, 1, 4, 2, 4]
    assert examples[3] == Example(
        f"{folder.name}_pr", folder.name, "predictive", tuple("vwxyz"), 4, "pr"
    )


def test_a_pickled_split_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test.pkl").write_bytes(pickle.dumps([MakesFolder()]))
    with pytest.raises(InputError, match="calls .*mkdir"):
        read_annotations(tmp_path, "causalvid", "test")
    assert not (tmp_path / "made").exists()


def test_real_forms_agree(reference):
    official = read_annotations(reference / "nextqa/official/test.csv", "nextqa")
    copied = read_annotations(reference / "nextqa/covgt_form/test.csv", "nextqa")
    assert [a.key for a, b in zip(official, copied, strict=True) if a != b] == ["3842638015_4"]
    table = read_annotations(reference / "msvd/hqga_form", "msvd", "val")
    original = read_annotations(reference / "msvd/json_form", "msvd", "val")
    assert [(e.key, e.video, e.answer) for e in table] == [
        (e.key, e.video, e.answer) for e in original
    ]
    assert len(read_annotations(reference / "msrvtt/hqga_form", "msrvtt", "val")) == 12_278
