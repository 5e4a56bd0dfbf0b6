import os
import pickle
import random
import resource
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stvqa.data.examples import Example, FeatureInfo
from stvqa.data.features import kept_steps, open_features
from stvqa.data.names import VideoIndex, find_videos, locate_videos, read_names
from stvqa.data.store import all_finite, from_arrays, write_features
from stvqa.errors import InputError
from stvqa.training.fingerprints import checksums


def h5(path, **contents):
    with h5py.File(path, "w") as file:
        file.update(contents)
    return path


def numbered(videos, *shape, width=3):
    """Features whose value is 100 x the video's number + the time step."""
    steps = np.arange(np.prod(shape)).reshape(*shape, 1)
    return np.stack([100.0 * video + steps for video in videos]).repeat(width, -1)


def objects_of(videos):
    feat = numbered(videos, 8, 4)[:, :, :, None].repeat(2, 3)
    bbox = np.zeros((*feat.shape[:-1], 4)) + [[32, 24, 160, 120], [0, 0, 0, 0]]
    return {"feat": feat, "bbox": bbox}


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        (np.array([14012319794, 7]), ["14012319794", "007"]),
        (np.array([14012319794.0, 7.0]), ["14012319794", "video7"]),
        (np.array([b"007", b"7"]), ["007", "7"]),
        (np.array(["caf\u00e9", "video6513"], h5py.string_dtype()), ["cafe\u0301.mp4", "6513"]),
    ],
)
def test_ids_of_any_type_join_in_any_order(tmp_path, ids, names):
    features = open_features(h5(tmp_path / "f.h5", ids=ids, feat=numbered([1, 2], 4)))
    assert features.read(names[::-1]).frames[:, 0, 0].tolist() == [200, 100]


@pytest.mark.parametrize(
    ("ids", "name", "shape"),
    [
        ("ids", "feat", (16,)),
        ("ids", "resnet_features", (8, 4)),
        ("ids", "resnext_features", (8,)),
        ("vid", "CLIPL_I", (32,)),
        ("vid", "swin_2d", (32,)),
        (None, "resnet_features", (8, 16)),
    ],
)
def test_public_frame_layouts(tmp_path, ids, name, shape):
    (tmp_path / "idx2vid.pkl").write_bytes(pickle.dumps(["5", "6"]))
    contents = {name: numbered([5, 6], *shape)} | ({ids: [5, 6]} if ids else {})
    features = open_features(h5(tmp_path / "f.h5", **contents))
    batch = features.read(["6"])
    steps = np.prod(shape)
    assert features.info == FeatureInfo(steps, 3)
    assert batch.frames[0, :, 0].tolist() == list(range(600, 600 + steps))
    assert batch.objects.shape == (1, steps, 0, 0) and np.isnan(batch.times).all()


@pytest.mark.parametrize("npz", [False, True])
def test_splits_and_objects_join_on_ids_and_time(tmp_path, npz):
    frames = [h5(tmp_path / f"{v[0]}.h5", ids=v, feat=numbered(v, 16)) for v in ([1, 2], [3, 4])]
    objects = h5(tmp_path / "o.h5", ids=[b"3", b"1", b"2"], **objects_of([3, 1, 2]))
    if npz:
        (objects := tmp_path / "regions").joinpath("0").mkdir(parents=True)
        for v in (1, 2, 3):
            np.savez(objects / "0" / f"{v}.npz", **{k: a[0] for k, a in objects_of([v]).items()})
    features = open_features(frames, objects, sizes={"3": (320, 240)})
    batch = features.read(["3", "1"])
    assert (features.info, set(features.videos)) == (FeatureInfo(16, 3, 2, 3), {"1", "2", "3"})
    assert batch.frames[:, 0, 0].tolist() == [300, 100]
    assert batch.objects[0, :, 0, 0].tolist() == list(range(301, 332, 2))
    assert np.allclose(batch.boxes[:, 0, 0], [[0.1, 0.1, 0.5, 0.5], [0.2, 0.2, 1, 1]])
    assert batch.sizes.tolist() == [[320, 240], [160, 120]]
    assert batch.object_mask[0, 0].tolist() == [True, False]
    bursts = open_features(frames, objects, bursts=True).read(["1"]).objects
    assert bursts[0, :6, 0, 0].tolist() == [100, 101, 102, 103, 108, 109]
    with pytest.raises(InputError, match="No features of 4"):
        features.read(["4"])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"feat": np.ones((2, 4, 3))}, "no video ids"),
        ({"ids": [1, 2], "feat": np.ones((3, 4, 3))}, "3 rows but 2"),
        ({"ids": [1, 1], "feat": np.ones((2, 4, 3))}, "more than once"),
        ({"ids": np.float32([14012319794]), "feat": np.ones((1, 4, 3))}, "rounds"),
        ({"ids": [1], "feat": np.ones((1, 3))}, "needs one array"),
        ({"ids": [1], "feat": np.ones((1, 1025, 1))}, "limits"),
        ({"ids": [1], **objects_of([1])}, "holds objects"),
    ],
)
def test_a_bad_layout_is_refused(tmp_path, contents, message):
    with pytest.raises(InputError, match=f"f.h5.*{message}"):
        open_features(h5(tmp_path / "f.h5", **contents))


def test_nan_names_the_video(tmp_path):
    feat = numbered([1, 2], 4)
    feat[1, 2, 0] = np.nan
    with pytest.raises(InputError, match="f.h5.*video 2 hold NaN"):
        open_features(h5(tmp_path / "f.h5", ids=[1, 2], feat=feat)).read(["1", "2"])
    with pytest.raises(InputError, match="video b hold NaN"):
        write_features(tmp_path / "g.h5", ["a", "b"], from_arrays(feat))
    assert [path.name for path in tmp_path.iterdir()] == ["f.h5"]


@given(arrays(st.sampled_from([np.float16, np.float32]), st.integers(0, 9)))
def test_the_quick_check_equals_isfinite(array):
    assert all_finite(array) == np.isfinite(array).all()


@given(st.integers(1, 300), st.integers(1, 300))
def test_kept_steps_are_the_middles(a, b):
    count, length = sorted([a, b])
    middles = (np.arange(count) + 0.5) * length / count
    assert np.abs(kept_steps((length,), count) + 0.5 - middles).max() <= 0.5 + 1e-9


def test_stores_that_do_not_belong_together_are_refused(tmp_path):
    row = from_arrays(np.ones((1, 2, 3)))
    a, b, c = (
        write_features(tmp_path / f"{i}.h5", [v], row, e)
        for i, (v, e) in enumerate(["ax", "by", "ax"])
    )
    with pytest.raises(InputError, match="shape or encoder"):
        open_features([a, b])
    with pytest.raises(InputError, match="both hold a"):
        open_features([a, c])


def test_newer_and_damaged_stores_are_refused(tmp_path):
    path = write_features(tmp_path / "f.h5", ["a"], from_arrays(np.ones((1, 2, 3))))
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-9])
    with h5py.File(path, "r+") as file:
        file.attrs["stvqa_store"] = 2
    with pytest.raises(InputError, match="version 2.*Upgrade"):
        open_features(path)
    with pytest.raises(InputError, match="cut.h5 is damaged"):
        open_features(tmp_path / "cut.h5")


@pytest.mark.filterwarnings("error")
def test_a_disk_that_fills_at_any_point_leaves_the_old_store(tmp_path):
    rows = [from_arrays(np.ones((1, 2, 30)), np.ones((1, 2, 3, 30)))] * 4
    path = write_features(tmp_path / "f.h5", "abcd", rows)
    before = path.read_bytes()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(0, len(before), 499):
        with pytest.raises(InputError, match="f.h5 cannot be written: File too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
            try:
                write_features(path, "efgh", rows)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_the_version_1_store_opens():
    features = open_features(Path(__file__).parent / "fixtures" / "store_v1.h5")
    batch = features.read(["clips/dog.mp4"])
    assert features.info == FeatureInfo(2, 3, 2, 1, "frame-encoder", "object-encoder")
    assert batch.frames.tolist() == [[[6, 7, 8], [9, 10, 11]]]
    assert batch.objects.ravel().tolist() == [4, 5, 6, 7]
    assert batch.boxes[0, 0, 0].tolist() == [0, 0.25, 0.5, 1]
    assert batch.object_mask.ravel().tolist() == [True, True, True, False]
    assert (batch.times.tolist(), batch.sizes.tolist()) == ([[1, 3]], [[640, 480]])


def test_writing_and_threaded_reading_hold_little(tmp_path):
    rows = (from_arrays(np.full((1, 16, 4096), v, np.float32)) for v in range(100))
    tracemalloc.start()
    features = open_features(write_features(tmp_path / "f.h5", range(100), rows))
    with ThreadPoolExecutor(3) as pool:
        means = list(pool.map(lambda v: features.read([str(v)]).frames.mean(), range(100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert means == list(range(100))
    assert peak < (tmp_path / "f.h5").stat().st_size / 8


def test_files_get_distinct_ids_and_names_find_them(tmp_path):
    for name in [
        "-a b.MP4",
        "cafe\u0301.mov",
        "x/v.mp4",
        "y/v.mp4",
        "y/v.avi",
        "y/._v.avi",
        "n.txt",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    files = find_videos([tmp_path])
    assert list(files) == ["-a b", "caf\u00e9", "x/v", "y/v.avi", "y/v.mp4"]
    assert list(find_videos([tmp_path / "x/v.mp4", tmp_path / "y/v.avi"])) == ["x/v", "y/v"]
    index = VideoIndex(list(files), [str(file) for file in files.values()])
    for name in ["x/v.mp4", ".\\x\\v.mp4", f"../{tmp_path.name}/x/v", str(tmp_path / "x/v.mp4")]:
        assert index.find(name) == "x/v"
    assert "z/v.mp4" not in index and "y/v.webm" not in index
    with pytest.raises(InputError, match="could be x/v, y/v.mp4"):
        index.find("v.mp4")


def test_msvd_names(tmp_path):
    (path := tmp_path / "names.txt").write_text("-4w_5_15 vid1\r\n\nmy clip.avi\tvideo9\n")
    assert read_names(path) == {"-4w_5_15": "1", "my clip": "video9"}


@pytest.mark.parametrize("frames", [np.float16, np.float32])
@pytest.mark.parametrize("objects", [np.float16, np.float32])
def test_frames_and_objects_each_keep_their_own_precision(tmp_path, frames, objects):
    rng = np.random.default_rng(0)
    written = from_arrays(
        rng.normal(size=(2, 3, 4)).astype(frames), rng.normal(size=(2, 3, 2, 5)).astype(objects)
    )
    read = open_features(write_features(tmp_path / "f.h5", ["a", "b"], written)).read(["a", "b"])
    np.testing.assert_array_equal(read.frames, written.frames, strict=True)
    np.testing.assert_array_equal(read.objects, written.objects, strict=True)


def test_loose_names_match_only_where_nothing_else_could(caplog):
    ids = ["v_kite", "Cat", "day2/dog", "ab", "AB"]
    index = VideoIndex(ids, [f"/home/me/videos/{video}.mp4" for video in ids])
    assert [index.find(name) for name in ["ab.mp4", "AB.mp4"]] == ["ab", "AB"]
    assert not caplog.text
    found = {
        "kite": "v_kite",
        "cat.MP4": "Cat",
        "v_Cat": "Cat",
        "D:\\clips\\Cat.mp4": "Cat",
        "/mnt/day2/dog.mp4": "day2/dog",
        "/mnt/day1/dog.mp4": None,
        "other/Cat.mp4": None,
    }
    assert {name: index.find(name) for name in found} == found
    assert len(caplog.records) == 1
    with pytest.raises(InputError, match="could be AB, ab"):
        index.find("Ab")
    with pytest.raises(InputError, match="Files in both"):
        index.find("D:/more/Cat.mp4")


def test_spans_are_found_by_any_name_of_their_video(tmp_path):
    index = VideoIndex(["a/kite#t=1.5,4", "7"], ["/v/a/kite.mp4", "/v/video7.mp4"])
    assert index.find("kite.mp4#t=1.50,4.0") == "a/kite#t=1.5,4"
    assert index.find("video7#t=2") == "7"
    assert "kite" not in index and "kite#t=1,4" not in index
    (tmp_path / "kite.mp4").touch()
    assert locate_videos(["kite#t=2", "fox"], tmp_path) == {"kite#t=2": tmp_path / "kite.mp4"}


def test_a_span_is_served_from_the_frames_inside_it(tmp_path, caplog):
    frames = numbered([1], 8)
    rows = from_arrays(frames, frames[:, :, None], times=[np.arange(8) + 0.5])
    path = write_features(tmp_path / "f.h5", ["a"], rows)
    batch = open_features(path).read(["a.mp4#t=2,4", "a", "a#t=7"])
    expected = [[2, 2, 2, 2, 3, 3, 3, 3], list(range(8)), [7] * 8]
    assert (batch.frames[..., 0] - 100).tolist() == (batch.times - 0.5).tolist() == expected
    assert np.array_equal(batch.objects[:, :, 0], batch.frames)
    assert caplog.text.count("--questions") == 1
    assert open_features(path, count=2).read(["a#t=2,4"]).times.tolist() == [[2.5, 3.5]]
    with pytest.raises(InputError, match="no frame .* start and end.*--questions"):
        open_features(path).read(["a#t=0.6,1.4"])
    public = open_features(h5(tmp_path / "public.h5", ids=[1], feat=frames))
    with pytest.raises(InputError, match="start and end.*--questions"):
        public.read(["1#t=2,4"])


@pytest.mark.parametrize("field", ["frames", "objects", "boxes", "object_mask"])
def test_a_digest_covers_the_rows_of_its_videos_and_no_more(tmp_path, field):
    def digest(name):
        with closing(open_features(tmp_path / name)) as features:
            return checksums(
                [Example(video, video, "why") for video in "abc"], features
            ).fingerprint

    def rows(videos):
        return from_arrays(numbered(videos, 4), numbered(videos, 4, 2))

    write_features(tmp_path / "f.h5", "abc", rows([1, 2, 3]))
    write_features(tmp_path / "g.h5", "dcba", rows([4, 3, 2, 1]))
    os.utime(tmp_path / "f.h5", (1, 1))
    assert digest("f.h5") == digest("g.h5")
    with h5py.File(tmp_path / "f.h5", "r+") as file:
        file[field][1, 2] = 0
    os.utime(tmp_path / "f.h5", (1, 1))
    assert digest("f.h5") != digest("g.h5")


def test_a_guessed_frame_size_is_pointed_out(tmp_path, caplog):
    frames = h5(tmp_path / "f.h5", ids=[1], feat=numbered([1], 16))
    objects = h5(tmp_path / "o.h5", ids=[1], **objects_of([1]))
    open_features(frames, objects, sizes={"1": (320, 240)}).read(["1"])
    assert not caplog.text
    open_features(frames, objects).read(["1", "1"])
    assert caplog.text.count("width and height") == 1


@pytest.mark.parametrize("line", ['"a b.avi","vid1"', "a b.avi;vid1;;\n;;;", " a b , 1 "])
def test_names_as_spreadsheets_save_them(tmp_path, line):
    (tmp_path / "names.csv").write_text(line)
    assert read_names(tmp_path / "names.csv") == {"a b": "1"}


def test_fuzzed_names_end_in_no_traceback(tmp_path):
    rng = random.Random(0)
    pieces = [*'ab1 \t\n\r,;"/\\.\0\xa0\u00e9', "vid", "v_", "#t=", ".mp4", "C:", "..", "9" * 400]
    index = VideoIndex(["a", "b/a", "1", "a#t=1"], integers=True)
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(10)))
        (tmp_path / "names.txt").write_text(text, encoding="utf-8")
        with suppress(InputError):
            read_names(tmp_path / "names.txt")
        with suppress(InputError):
            assert index.find(text) in [None, *index]
