"""Damaged copies of good files either read or raise InputError."""

import json
import pickle
import random
from contextlib import suppress
from pathlib import Path

import pytest
from test_forms import FORMS
from test_scoring import LETTERED, NEXT, OPEN, REPLY_FORMS, TRUTH, records

from stvqa.cog.files import check, to_line
from stvqa.cog.generator import generate, variant_named
from stvqa.data.annotations import read_annotations, read_questions
from stvqa.data.tables import write_rows
from stvqa.errors import InputError
from stvqa.evaluation.groups import read_video_meta
from stvqa.evaluation.scoring import score
from stvqa.settings import load_settings

ROUNDS = 40
PIECES = [bytes([byte]) for byte in b"\"',;\t\n\r[]{}:-.09A\0\xff~"]
PIECES += [text.encode() for text in ("null", "NaN", "1e999", "²", "ß", "\\ud83d", "9" * 5000)]
VALUES = [None, True, -1, 0, 2.5, 10**400, float("inf"), "", "B", "²", "\ud83d", "a/\0"]
VALUES += [[], {}, [[]], [{}], [None, 1], {"question": []}, [{"question": "q"}]]


def damaged_bytes(data, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice([b"", *PIECES]) + data[at + rng.choice([0, 1, 1, 6]) :]
    return data


def damaged_value(value, rng):
    """`value` with one part removed or of another type."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy = value.copy()
    key = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged_value(copy[key], rng)
    return copy


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode(errors="replace")


def fuzz(files, read):
    """Damage each of `files` in turn, and call `read` on every copy."""
    rng = random.Random(0)
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(as_bytes(content))
    read()
    for name, content in files.items():
        for _ in range(ROUNDS):
            if isinstance(content, dict | list) and rng.random() < 0.7:
                Path(name).write_bytes(as_bytes(damaged_value(content, rng)))
            else:
                Path(name).write_bytes(damaged_bytes(as_bytes(content), rng))
            with suppress(InputError):
                read()
        Path(name).write_bytes(as_bytes(content))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FORMS)
def test_annotations(name):
    fuzz({name: FORMS[name][0]}, lambda: read_questions(name))


@pytest.mark.parametrize("name", ["q.xlsx", "q.parquet"])
def test_binary_tables(name):
    Path("q.csv").write_text(NEXT)
    write_rows(read_questions("q.csv")[1], name)
    fuzz({name: Path(name).read_bytes()}, lambda: read_annotations(name))


@pytest.mark.parametrize("annotations", ["a.csv", None])
@pytest.mark.parametrize("form", REPLY_FORMS)
def test_replies(form, annotations):
    Path("a.csv").write_text(LETTERED)

    def read():
        with suppress(InputError):  # bare predictions need annotations
            score("p.json", "custom", annotations)

    fuzz({"p.json": REPLY_FORMS[form]}, read)


def test_vocabulary_indices():
    entries = records((5, 5), (7, 5), (-1, -1), (5, -1), (7, 7), keys="01234")
    fuzz({"p.json": entries, "a.csv": OPEN}, lambda: score("p.json", "msvd", "a.csv"))


def test_spans():
    files = {"p.json": records((0, 0), (0, 1), (2, 2), (0, 0)), "a.csv": NEXT, "t.json": TRUTH}
    files["s.json"] = {"1_0": [15, 25], "1_1": [6, 6]}
    fuzz(files, lambda: score("p.json", "nextgqa", "a.csv", "s.json", "t.json"))


def test_video_lengths():
    text = "video,frame_count,fps,duration,objects\na,800,10,,3\nb,,,12.5,"
    fuzz({"meta.csv": text}, lambda: read_video_meta("meta.csv"))


def test_causal_vidqa():
    groups = ["descriptive", "explanatory", "predictive", "counterfactual"]
    text = {g: {"question": g, "answer": list("abcde"), "reason": list("vwxyz")} for g in groups}
    labels = {group: {"answer": 0, "reason": 4} for group in groups}
    files = {"QA/v/text.json": text, "QA/v/answer.json": labels, "test.pkl": pickle.dumps(["v"])}
    fuzz(files, lambda: read_annotations(".", "causalvid", "test"))


@pytest.mark.parametrize("family", ["GetColor", "GoShapeOf", "AndCompareShape"])
def test_cog(family):
    example = next(generate(variant_named("canonical"), 1, families=[family]))
    fuzz({"cog_a.json": json.loads(to_line(example))}, lambda: check("cog_a.json"))


def test_settings():
    fuzz({"settings.ini": "[stvqa]\ndata = ~/d\ndevice = 'cpu' ; a comment\n"}, load_settings)
