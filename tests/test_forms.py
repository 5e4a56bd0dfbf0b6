"""The benchmarks' layouts, the table formats, and the settings that describe a file."""

import csv
import json
import logging

import numpy as np
import openpyxl
import pandas as pd
import pytest

from stvqa.data import tables
from stvqa.data.annotations import read_annotations, read_questions
from stvqa.data.answers import normalise_answer
from stvqa.data.sources import DatasetFiles
from stvqa.data.store import from_arrays, write_features
from stvqa.data.tables import TABLE_SUFFIXES, write_rows
from stvqa.errors import InputError
from stvqa.settings import Settings, load_settings
from stvqa.training.overrides import override


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content):
    with open(name, "w", encoding="utf-8") as file:
        file.write(content if isinstance(content, str) else json.dumps(content))
    return name


def facts(name, **settings):
    return [(e.key, e.video, e.options, e.answer) for e in read_annotations(name, **settings)]


Q = {"question": "What rolls?"}
PAIR = ("ball", "cube")
FORMS = {
    "star.json": (
        [
            Q
            | {"question_id": "Seq_1", "video_id": "AB12", "start": 1.5, "end": 4, "answer": "cube"}
            | {"choices": [{"choice_id": n, "choice": text} for n, text in enumerate(PAIR)]}
        ],
        [("AB12_Seq_1", "AB12#t=1.5,4", PAIR, 1)],
    ),
    "tvqa.jsonl": (
        "\n".join(
            json.dumps(
                {"vid_name": "s1", "q": "Who?", "qid": n, "ts": ts, "answer_idx": 1}
                | {"a0": "ball", "a1": "cube"}
            )
            for n, ts in enumerate(["2.5-7.25", "NaN-NaN", "3-3"])
        ),
        [("s1_0", "s1#t=2.5,7.25", PAIR, 1), ("s1_1", "s1", PAIR, 1), ("s1_2", "s1", PAIR, 1)],
    ),
    "how2qa.csv": (
        "Title\n-x,[7.0:18.5],d,a,c,Which?,b\n-x,[0.0:9.0],1,2,3,How many?,0\n",
        [("-x_0", "-x#t=7,18.5", tuple("abcd"), 1), ("-x_1", "-x#t=0,9", tuple("0123"), 0)],
    ),
    "tgif.csv": (
        "gif_name\tquestion\ta1\ta2\tanswer\tvid_id\tkey\n"
        "g\tFirst?\tball\tcube\t0\tT1\t9\ng\tLast?\tball\tcube\t1\tT2\t9\n",
        [("g_0", "g", PAIR, 0), ("g_1", "g", PAIR, 1)],
    ),
    "ivqa.csv": (
        "video_id,question,answer1,answer2,answer3\nv,What?,orb,Ball.,ball\n",
        [("v_0", "v", (), "Ball.")],
    ),
    "unlabelled options.csv": (
        "video_id,question,answer1,answer2\nv,What?,ball,cube\n",
        [("v_0", "v", PAIR, None)],
    ),
    "egoschema on the hub.json": (
        [Q | {"video_idx": "u", "option": list(PAIR), "answer": "1"}],
        [("u_0", "u", PAIR, 1)],
    ),
    "mvbench.json": (
        [
            Q
            | {"video": "a.mp4", "candidates": list(PAIR), "answer": "ball", "start": 2, "end": 3},
            Q | {"video": "a.mp4", "candidates": ["cube"], "answer": "cube"},
        ],
        [("a.mp4_0", "a.mp4#t=2,3", PAIR, 0), ("a.mp4_1", "a.mp4", ("cube",), 0)],
    ),
    "videomme.json": (
        [
            Q
            | {"video_id": "001", "videoID": "yt", "question_id": "001-1"}
            | {"options": ["A. x", "B. y"], "answer": "B"}
        ],
        [("yt_001-1", "yt", ("A. x", "B. y"), 1)],
    ),
    "longvideobench.json": (
        [
            Q
            | {"id": "y_0", "video_id": "y", "video_path": "y.mp4", "position": [4, 90]}
            | {"candidates": list(PAIR), "correct_choice": 1}
        ],
        [("y_0", "y.mp4", PAIR, 1)],
    ),
    "perception.json": (
        {
            f"video_{n}": {
                "metadata": {"split": "valid"},
                "grounded_question": [{"id": 0, "question": "Track it."}],
                "mc_question": [Q | {"id": 0, "options": list(PAIR), "answer_id": n}][: 2 - n],
            }
            for n in range(3)
        },
        [("video_0_0", "video_0", PAIR, 0), ("video_1_0", "video_1", PAIR, 1)],
    ),
    "chat.json": (
        [
            {
                "id": 5,
                "video": "v",
                "conversations": [
                    {"from": who, "value": text}
                    for who, text in zip(
                        ["human", "gpt"] * 2, ["<video>\nA?", "x", "B?", "y"], strict=True
                    )
                ],
            }
        ],
        [("v_0", "v", (), "x"), ("v_1", "v", (), "y")],
    ),
    "wrapped.json": ({"version": 2, "data": [Q | {"video": "v"}]}, [("v_0", "v", (), None)]),
    "by id.json": ({"k": Q | {"video": "v"}}, [("k", "v", (), None)]),
    "from pandas.json": (
        pd.DataFrame([Q | {"video": "v", "answers": ["orb", "ball", "ball"]}]).to_json(),
        [("v_0", "v", (), "ball")],
    ),
    "lettered object.jsonl": (
        Q | {"video": "v", "options": {"B": "cube", "A": "ball"}, "answer": "B."},
        [("v_0", "v", PAIR, 1)],
    ),
    "numpy list.csv": (
        "video,question,options,answer\nv,q,\"['ball'\n 'cube']\",(b)",
        [("v_0", "v", PAIR, 1)],
    ),
    "counted from 1.csv": (
        "video,question,Option (A),Option (B),answer\nv,q,ball,cube,2\nv,r,ball,cube,1",
        [("v_0", "v", PAIR, 1), ("v_1", "v", PAIR, 0)],
    ),
    "clock.csv": (
        "video;question;Start Time;End Time\nv;q;1:05;00:01:07,5\nv;r;2,5;\nv;s;;",
        [("v_0", "v#t=65,67.5", (), None), ("v_1", "v#t=2.5", (), None), ("v_2", "v", (), None)],
    ),
    "ts is a date.csv": ("video,question,ts\nv,q,2024-05-01", [("v_0", "v", (), None)]),
    "trailing commas.csv": (
        "video,question\nv,q,\nw,r,\n",
        [("v_0", "v", (), None), ("w_0", "w", (), None)],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_opens_as_it_is(name):
    content, expected = FORMS[name]
    assert facts(saved(name, content)) == expected


def test_answers_in_a_second_file():
    saved("val_q.json", [Q | {"video_name": "k", "question_id": f"v_k_{n}"} for n in (1, 2)])
    saved("val_a.json", [{"question_id": f"v_k_{n}", "answer": str(n), "type": 7} for n in (2, 1)])
    examples = read_annotations(".", split="val")
    assert [(e.answer, e.type) for e in examples] == [("1", "7"), ("2", "7")]
    rows = [Q | {"q_uid": uid, "option 0": "ball", "option 1": "cube"} for uid in "uw"]
    saved("subset_answers.json", {"w": 1})
    assert facts(saved("questions.json", rows)) == [("u", "u", PAIR, None), ("w", "w", PAIR, 1)]


REFUSED = [
    ("video,question,A,B,C,answer\nv,q,x,y,z,1\nv,r,x,y,z,2", "data.answers=from0 or .*from1"),
    ("video,question,a0,a1,a2,answer\nv,q,1,2,3,2.0\nv,r,1,2,3,", "could be .*option's text"),
    ("video,question,answer,type\nv,Then, who?,man,\nv,Who?,boy,", "line 2: more cells"),
    ('video\tquestion\tanswer\nv\t"who\tman\nv\tis 6"\tboy', "line 2: a quotation mark"),
    ('video,question\nv,"two\nlines"\nw,', "line 4: question is empty"),
    ("video_id,clip,question\n1,kite,q", "video_id and clip.*data.columns=video="),
    ("video,question,Alt 1,Alt 2,answer\nv,q,x,y,B", r"data.columns=options=Alt 1\+Alt 2"),
    ("video,question,picks,answer\nv,q,\"['x', 'y']\",1", "data.columns=options=picks"),
    ("video,question,a0,answer\nv,q,x,x", "more than one option"),
    ("video,question,start,end\nv,q,5,2", "line 2: v cannot be cut"),
    ("video,question,start\nv,q,May 5", "line 2: start is 'May 5'"),
    ("video,question,ts\nv,q,1-2\nv,r,soon", "line 3: the span is 'soon'"),
    ([{"film": "v", "frage": "q"}], "no column video or question; its columns are film, frage"),
    ([Q | {"video": "v", "options": [{"id": 1}, {"id": 2}]}], "item 1: options must be texts"),
    ([{"video": "v", "question": "half \ud83d"}], "item 1: .*half of an emoji"),
    ('[{"video": "v", "question": ' + "9" * 5000 + "}]", "not valid JSON"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_a_doubtful_file_is_refused_with_its_cure(content, message):
    is_csv = isinstance(content, str) and content[0] != "["
    with pytest.raises(InputError, match=message):
        read_annotations(saved("q.csv" if is_csv else "q.json", content))


def test_users_name_their_columns_and_their_numbering():
    name = saved("q.csv", "Titel\nFilm,Frage,Eins,Zwei,Richtig,start\nv,Was?,ball,cube,1,Mai")
    columns = "video=Film,question=frage,options=Eins+Zwei,answer=Richtig,start="
    assert facts(name, columns=columns, answers="from1") == [("v_0", "v", PAIR, 0)]
    source = override(DatasetFiles(), {"columns": columns, "answers": "from0", "test": name})
    assert [example.answer for example in source.located().examples("test")] == [1]
    with pytest.raises(InputError, match="no column Art, which data.columns gives for type"):
        read_annotations(name, columns={"video": "Film", "question": "Frage", "type": "Art"})
    with pytest.raises(InputError, match="role=column"):
        read_annotations(name, columns="film=Film")


def test_a_file_is_described_once_in_one_line(caplog):
    name = saved("q.csv", "clip,question,answer,notes,start\nv,q,x,,1\nv,r,,,2")
    with caplog.at_level(logging.WARNING, "stvqa"):
        read_annotations(name)
        read_annotations(name)
    assert caplog.messages == [
        "q.csv: 2 open-ended questions, 1 labelled; video from clip; clips are cut by start; "
        "ignored columns: notes."
    ]


def test_a_workbook_with_a_title_and_notes():
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("questions")
    for row in [["Title"], [], ["video", "question", "answer"], ["007", "q", 2], [8, "r", "NA"]]:
        sheet.append(row)
    book.save("train.xlsx")
    assert facts(".", split="train") == [("007_0", "007", (), "2"), ("8_0", "8", (), "NA")]
    sheet.append([9])
    book.save("train.xlsx")
    with pytest.raises(InputError, match="row 6: question is empty"):
        read_annotations("train.xlsx")
    book.copy_worksheet(sheet)
    book.save("train.xlsx")
    with pytest.raises(InputError, match="on the sheets"):
        read_annotations("train.xlsx")


def test_parquet_keeps_lists_and_large_ids():
    rows = {"video": [2**62 + 1, 5], "question": ["q", "r"], "options": [list(PAIR)] * 2}
    frame = pd.DataFrame(rows | {"answer": pd.array([1, None], "Int64")})
    frame.set_index("video").to_parquet("q.parquet")
    big = str(2**62 + 1)
    assert facts("q.parquet") == [(f"{big}_0", big, PAIR, 1), ("5_0", "5", PAIR, None)]


@pytest.mark.parametrize("name", ["q.parquet", "q.xlsx", "q.xls"])
def test_text_under_a_binary_suffix_is_refused(name):
    with pytest.raises(InputError, match="Save it"):
        read_annotations(saved(name, "video,question\nv,q"))


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="Split it"):
        read_annotations(saved("q.csv", "video,question\nv,q"))


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_a_users_rows_come_back_as_they_were(suffix):
    row = {
        "My Note": "NA",
        "Video ID": "-4ws_1",
        "question": "Café, or tea?",
        "choices": list(PAIR),
    }
    examples, frame = read_questions(saved("q.json", [row, row | {"Video ID": "007"}]))
    assert list(frame.columns) == list(row)
    write_rows(frame.assign(prediction="ball"), f"out{suffix}")
    again, written = read_questions(f"out{suffix}")
    assert again == examples
    assert written.drop(columns="prediction").equals(frame)


def test_written_text_is_never_a_formula():
    texts = ["=1+1", "@SUM(A1)", "-2+3", "+A1|x", "-1.5"]
    frame = pd.DataFrame({"=name": texts})
    write_rows(frame, "out.xlsx")
    cells = openpyxl.load_workbook("out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(t, "s") for t in ["=name", *texts]]
    write_rows(frame, "out.csv")
    with open("out.csv") as file:
        assert [cell[0] for (cell,) in csv.reader(file)] == [*"'''''", "-"]
    with pytest.raises(InputError, match="must end in"):
        write_rows(frame, "out.json")
    with pytest.raises(InputError, match="control characters"):
        write_rows(pd.DataFrame({"a": ["\x01"]}), "out.xlsx")


def test_spellings_of_an_answer():
    alike = [
        ["Yes.", " YES!", "“yes”"],
        ["2", "2.0", "two"],
        ["café", "cafe\u0301"],
        ["1,000", "1e3"],
    ]
    assert [len(set(map(normalise_answer, group))) for group in alike] == [1, 1, 1, 2]
    distinct = ["-1", "1", "2.5", "25", ".5", "5", "c++", "c", "c#", "?", "10", "100", "50%", "50"]
    assert list(map(normalise_answer, distinct)) == distinct


def videos(examples):
    return [example.video for example in examples]


def test_a_split_column_is_applied_everywhere():
    splits = ["train", "Training", "dev", "test", "testing"]
    rows = [f"v{n},q,x,{split}" for n, split in enumerate(splits)]
    name = saved("all.csv", "\n".join(["video,question,answer,split", *rows]))
    source = DatasetFiles(folder=".", train=name)
    assert source.has("val") and source.has("test")
    found = [videos(source.examples(split)) for split in ("train", "val", "test", name)]
    assert found == [["v0", "v1"], ["v2"], ["v3", "v4"], ["v3", "v4"]]
    saved(name, "video,question,split\na,q,train\nb,q,val")
    with pytest.raises(InputError, match="none is test"):
        source.examples(name)
    saved(name, "video,question,split\na,q,train\nb,q,trian")
    with pytest.raises(InputError, match="line 3: the split is 'trian'"):
        source.examples("train")


def test_each_split_may_name_one_folder():
    for split in ("train", "val"):
        saved(f"{split}.csv", f"video,question\n{split},q")
    assert videos(DatasetFiles(train=".", val=".").examples("val")) == ["val"]


def store(ids):
    write_features("features.h5", ids, from_arrays(np.zeros((len(ids), 2, 4))))


@pytest.mark.parametrize("extracted", [True, False])
def test_the_hold_out_takes_whole_videos(extracted):
    ids = [f"clip{n}" for n in range(20)]
    if extracted:
        store(ids)
    source = DatasetFiles(folder=".")
    saved("train.csv", "\n".join(["video,question", *(f"{name},q" for name in ids)]))
    held = videos(source.examples("val"))
    assert held == ["clip6", "clip11"]  # stored runs rely on this choice
    rows = [f"{name}{rest}" for name in ids for rest in (",q,", ".mp4,q,", ",q,3")]
    saved("train.csv", "\n".join(["video,question,start", *rows]))
    expected = [f"{name}{rest}" for name in held for rest in ("", ".mp4", "#t=3")]
    assert videos(source.examples("val")) == expected


def test_missing_videos_are_skipped_only_on_request_and_counted(caplog):
    store(["a"])
    saved("test.csv", "video,question\na,q\nb,q\nb,r")
    with pytest.raises(InputError, match="1 of the 2 videos.*data.skip_missing"):
        DatasetFiles(folder=".").load("test")
    source = DatasetFiles(folder=".", skip_missing=True)
    assert videos(source.load("test")[0]) == ["a"]
    assert videos(source.skipped("test")) == ["b", "b"]
    assert "Skipped 2 of 3 questions" in caplog.text
    with pytest.raises(InputError, match="Extract them"):
        source.load(saved("other.csv", "video,question\nb,q"))


@pytest.mark.parametrize("foreign", [b"key = 1\n", b"[app]\nx=1\nx=2", b"[app]\nname=caf\xe9"])
def test_another_programs_settings_are_passed_over(tmp_path, monkeypatch, foreign):
    (tmp_path / "settings.ini").write_bytes(foreign)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    assert load_settings() == Settings()


def test_our_own_settings_are_read_or_refused(tmp_path):
    file = tmp_path / "settings.ini"
    file.write_text("[ STVQA ]\r\ndata = here\r\n  Device: CPU\r\n")
    assert (load_settings().data.name, load_settings().device) == ("here", "cpu")
    file.write_text("[stvqa]\ndevice = cpu", encoding="utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        load_settings()
    file.write_text("device = cpu")
    with pytest.raises(InputError, match="no section"):
        load_settings()


@pytest.mark.parametrize(
    "cell", ['["red", "blue", null]', "['red', 'blue', None]", '["red", "blue", NaN]']
)
def test_a_list_that_is_padded_with_missing_values_gains_no_option(cell):
    pd.DataFrame({"video": ["v"], "question": "q", "options": cell}).to_csv("a.csv", index=False)
    assert read_annotations("a.csv")[0].options == ("red", "blue")
