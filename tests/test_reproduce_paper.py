"""The paper scale on the real annotation files, with stand-in features in the public layouts."""

import json
import pickle
import shlex
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from spelling import write_encoder

from stvqa.errors import InputError
from stvqa.reproduce.complexity import rescored_marks, split_rows
from stvqa.reproduce.rescoring import rescore
from stvqa.reproduce.scales import NAMES
from stvqa.reproduce.study import Study

WIDTH = 16
rng = np.random.default_rng(0)


def write_h5(file, ids, **shapes):
    file.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file, "w") as store:
        if ids.dtype.kind == "i":
            store["ids"] = ids
        for name, shape in shapes.items():
            values = rng.random((len(ids), *shape), np.float32)
            store[name] = np.sort(200 * values) if name == "bbox" else values


def write_table_set(folder, splits, frames, objects):
    folder.mkdir(parents=True)
    for split, rows in splits.items():
        rows.to_csv(folder / f"{split}.csv", index=False)
        ids = rows["video"].astype(np.int64).unique()
        if frames == "transtr":
            write_h5(folder / f"model_base_vqa_capfilt_large/{split}.h5", ids, feat=(16, WIDTH))
        else:
            write_h5(folder / f"frame_feat/app_feat_{split}.h5", ids, resnet_features=(8, 4, WIDTH))
        shapes = {"feat": (8, 4, objects, WIDTH), "bbox": (8, 4, objects, 4)}
        write_h5(folder / f"region_feat_n/acregion_8c{objects}b_{split}.h5", ids, **shapes)


def write_causal(folder, videos):
    options = [f"w{n}" for n in range(5)]
    parts = {"descriptive": ["answer"], "explanatory": ["answer"]}
    parts |= dict.fromkeys(["predictive", "counterfactual"], ["answer", "reason"])
    for name in ("split", "region_feat_aln"):
        (folder / name).mkdir(parents=True)
    for video in videos:
        (folder / "QA" / video).mkdir(parents=True)
        text = {
            k: {"question": "why [person_1] ?"} | dict.fromkeys(v, options)
            for k, v in parts.items()
        }
        labels = {k: {part: int(rng.integers(5)) for part in v} for k, v in parts.items()}
        (folder / "QA" / video / "text.json").write_text(json.dumps(text))
        (folder / "QA" / video / "answer.json").write_text(json.dumps(labels))
        feat, bbox = rng.random((8, 4, 20, WIDTH), np.float32), np.sort(rng.random((8, 4, 20, 4)))
        np.savez(folder / "region_feat_aln" / f"{video}.npz", feat=feat, bbox=bbox)
    for n, split in enumerate(("train", "valid", "test")):
        (folder / "split" / f"{split}.pkl").write_bytes(pickle.dumps(videos[n::3]))
    (folder / "idx2vid.pkl").write_bytes(pickle.dumps(videos))
    write_h5(folder / "appearance_feat.h5", np.array(videos), resnet_features=(8, 16, WIDTH))


def stand_ins(reference, data, rows=None):
    """Fill `data` with all four data sets, and return the `changes` of a few tiny steps.

    Splits that `reference` lacks are its validation questions under other video ids.
    """

    def read(name, shift=0):
        table = pd.read_csv(reference / name, dtype=str, keep_default_na=False, nrows=rows)
        return table.assign(video=table["video"].astype(np.int64) + shift)

    nextqa = {"train": read("nextqa/official/val.csv", 10**11)}
    nextqa |= {split: read(f"nextqa/official/{split}.csv") for split in ("val", "test")}
    msvd = {split: read(f"msvd/hqga_form/{split}.csv") for split in ("train", "val", "test")}
    shifts = {"train": -6000, "val": 0, "test": 1000}
    msrvtt = {split: read("msrvtt/hqga_form/val.csv", shift) for split, shift in shifts.items()}
    write_table_set(data / "nextqa", nextqa, "transtr", 20)
    write_table_set(data / "msvd", msvd, "hqga", 10)
    write_table_set(data / "msrvtt", msrvtt, "transtr", 10)
    shutil.copy(reference / "nextqa/video_meta.csv", data / "nextqa")
    keys = json.loads((reference / "predictions/causalvid_test_TranSTR.json").read_bytes())
    videos = list(dict.fromkeys(key.rpartition("_")[0] for key in keys))
    write_causal(data / "causalvid", videos[: (rows or 1200) // 4])
    write_encoder(data / "text", WIDTH)
    changes = [f"text.encoder={data / 'text'}", "text.pretrained=false", "training.steps=3"]
    changes += [f"model.width={WIDTH}", "model.heads=1", "model.feed_forward=16"]
    return shlex.join([*changes, "training.batch=8", "precision=fp32"])


def test_all_four_data_sets_train_and_score(reference, tmp_path, caplog):
    changes = stand_ins(reference, tmp_path / "data", rows=40)
    study = Study("paper", "paper", tmp_path / "out", tmp_path / "data", 1, changes)
    for dataset in NAMES:
        (found,) = study.outcomes({"TranSTR": {}}, dataset)["TranSTR"]
        assert found.scores["count"] == (18 if dataset == "causalvid" else 40)
        assert found.scores["accuracy"] == pytest.approx(100 * np.mean(found.right))
        assert all(1 <= len(record["frames"]) <= 5 for record in found.records.values())

    test = tmp_path / "data/msvd/test.csv"  # other test questions are not answered from memory
    pd.read_csv(test).head(7).to_csv(test, index=False)
    assert study.outcomes({"TranSTR": {}}, "msvd")["TranSTR"][0].scores["count"] == 7
    train = tmp_path / "data/msvd/train.csv"  # and other training questions are noticed
    before = study.runs({"TranSTR": {}}, "msvd")
    pd.read_csv(train).head(30).to_csv(train, index=False)
    assert study.runs({"TranSTR": {}}, "msvd") != before
    assert "since the data changed (train)" in caplog.text


def test_all_missing_data_is_listed_before_training(tmp_path):
    with pytest.raises(InputError) as error:
        Study("paper", "paper", tmp_path / "out", tmp_path).check(*NAMES)
    for words in ("train.csv", "test.csv", "stvqa extract", "bcmi/Causal-VidQA", "msrvtt"):
        assert words in str(error.value)
    assert not (tmp_path / "out").exists()


def test_the_authors_predictions_give_their_split_by_length(reference, tmp_path):
    shutil.copytree(reference / "nextqa/official", tmp_path / "nextqa")
    study, file = Study("table5", data=tmp_path), reference / "predictions/nextqa_test_TranSTR.json"
    meta = pd.read_csv(reference / "nextqa/video_meta.csv")
    meta.fillna({"fps": 29.97}).to_csv(tmp_path / "meta.csv", index=False)  # one video has none
    (row,) = split_rows(rescored_marks(study, str(file), str(tmp_path / "meta.csv")))
    assert (round(row["at most"], 2), round(row["above"], 2)) == (61.42, 62.35)
    assert row["low"] < 0 < row["difference"] < row["high"] and row["questions above"] == 980
    with pytest.raises(InputError, match="msvd in its name"):
        rescore(str(file), tmp_path, ["msvd"])
