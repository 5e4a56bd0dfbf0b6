import struct
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stvqa.data import pictures
from stvqa.data.clips import write_clip
from stvqa.data.video import sample_frames
from stvqa.errors import InputError


def picture(number):
    """Bars that spell the frame's number in binary, with a red corner at the top left."""
    image = np.zeros((48, 64, 3), np.uint8)
    image[:] = 255 * np.unpackbits(np.uint8([number])).repeat(8)[:, None]
    image[:16, :16] = 255, 0, 0
    return image


def encode(path, codec="libx264", pixels="yuv420p", stamps=range(40), muxer=None, **options):
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 10, options)
        stream.width, stream.height, stream.pix_fmt = 64, 48, pixels
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(sampled):
    return np.packbits(sampled.pixels[:, 40, 4::8, 0] > 127).tolist()


REORDERED = {"x264-params": "bframes=3:b-adapt=0:keyint=12:scenecut=0:qp=5"}
KINDS = {
    "b-frames.mp4": REORDERED,
    "open-gop.mp4": {"x264-params": REORDERED["x264-params"] + ":open-gop=1"},
    "b-frames.avi": REORDERED,
    "b-frames.mkv": REORDERED,
    "b-frames.flv": REORDERED,
    "late.ts": {"stamps": range(50, 90), **REORDERED},
    "late.mp4": {"stamps": range(50, 90)},
    "late.mkv": {"stamps": range(50, 90)},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": "8"},
    "live.webm": {"codec": "libvpx", "muxer": {"live": "1"}, "g": "8"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "8"},
    "hevc.mov": {"codec": "libx265", "x265-params": "keyint=12:log-level=none:qp=5"},
    "mpeg4.avi": {"codec": "mpeg4", "bf": "2"},
    "ten-bit.mkv": {"pixels": "yuv420p10le"},
    "full-range.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "grey.mkv": {"codec": "ffv1", "pixels": "gray"},
    "-caf\u00e9 100%d:a.mp4": {},
}


@pytest.mark.parametrize("name", KINDS)
def test_the_right_frames_at_the_right_times(tmp_path, monkeypatch, name):
    encode(tmp_path / name, **KINDS[name])
    monkeypatch.chdir(tmp_path)
    sampled = sample_frames(name, 4)
    assert (sampled.pixels.shape, sampled.pixels.dtype) == ((4, 48, 64, 3), np.uint8)
    assert numbers(sampled) == [5, 15, 25, 35]
    assert [*sampled.times, sampled.duration] == pytest.approx([0.5, 1.5, 2.5, 3.5, 4])
    assert sampled.pixels[0, 4, 4].tolist() == pytest.approx(
        [76] * 3 if "grey" in name else [255, 0, 0], abs=8
    )


@pytest.fixture(scope="module")
def open_gop(tmp_path_factory):
    path = encode(tmp_path_factory.mktemp("gop") / "a.mp4", **KINDS["open-gop.mp4"])
    with av.open(path) as container:
        return path, np.stack([f.to_ndarray(format="rgb24") for f in container.decode(video=0)])


@given(st.integers(1, 90))
def test_skipping_packets_equals_decoding_them_all(open_gop, count):
    path, every = open_gop
    middles = ((np.arange(count) + 0.5) * 40 / count + 0.01 - 1e-9).astype(int)
    assert np.array_equal(sample_frames(path, count).pixels, every[middles])


def test_a_stream_without_timestamps(tmp_path):
    sampled = sample_frames(encode(tmp_path / "raw.h264", **REORDERED), 4)
    assert numbers(sampled) == [5, 15, 25, 35] and sampled.duration == pytest.approx(4)


def test_an_edit_list_hides_the_first_frames(tmp_path):
    sampled = sample_frames(encode(tmp_path / "trimmed.mp4", stamps=range(-8, 32)), 4)
    assert numbers(sampled) == [12, 20, 28, 36]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_rate_is_sampled_by_time(tmp_path, suffix):
    stamps = [*range(20), *range(20, 71, 10), 78, 79]
    sampled = sample_frames(encode(tmp_path / f"a.{suffix}", stamps=stamps, bf="0"), 4)
    assert numbers(sampled) == [10, 21, 23, 25] and sampled.times == pytest.approx([1, 3, 5, 7])


@pytest.mark.parametrize(("frames", "expected"), [(1, [0, 0, 0, 0]), (2, [0, 0, 1, 1])])
def test_a_short_video_repeats_frames(tmp_path, frames, expected):
    assert numbers(sample_frames(encode(tmp_path / "a.mp4", stamps=range(frames)), 4)) == expected


def test_palette(tmp_path):
    first, *rest = (Image.fromarray(picture(number)).quantize() for number in range(8))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    assert numbers(sample_frames(tmp_path / "a.gif", 4)) == [1, 3, 5, 7]
    path = tmp_path / "a.mov"
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 10, width=64, height=48, pix_fmt="pal8")
        colours = np.tile(np.uint8([255, 200, 30, 10]), (256, 1))
        frame = av.VideoFrame.from_ndarray((np.zeros((48, 64), np.uint8), colours), "pal8")
        container.mux(stream.encode(frame) + stream.encode())
    assert sample_frames(path, 1).pixels[0, 0, 0].tolist() == [200, 30, 10]


def patch(path, marker, offset, data):
    contents = bytearray(path.read_bytes())
    at = contents.index(marker) + offset
    contents[at : at + len(data)] = data
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize(
    ("name", "marker", "offset", "data"),
    [
        ("a.avi", b"strh", 40, struct.pack("<I", 400)),
        ("a.mkv", b"\x44\x89\x88", 3, struct.pack(">d", 40_000)),
        ("a.mp4", b"mdhd", 20, struct.pack(">I", 1_000_000)),
    ],
)
def test_a_header_that_overstates_the_length(tmp_path, name, marker, offset, data):
    sampled = sample_frames(patch(encode(tmp_path / name, bf="0"), marker, offset, data), 4)
    assert numbers(sampled) == [5, 15, 25, 35]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),  # a phone held upright
        ((-1, 0, 0, -1), lambda image: np.rot90(image, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_rotation(tmp_path, matrix, shown):
    path = encode(tmp_path / "a.mp4", stamps=range(3))
    stored = sample_frames(path, 1).pixels[0]
    a, b, c, d = (value << 16 for value in matrix)
    patch(path, b"tkhd", 44, struct.pack(">5i", a, b, 0, c, d))
    assert np.array_equal(sample_frames(path, 1).pixels[0], shown(stored))


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.flv"])
def test_a_truncated_file_is_refused(tmp_path, name):
    path = tmp_path / name
    encode(path, muxer={"movflags": "faststart"} if "fast" in name else None, g="1")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=f"{name}.*(cut short|ends within)"):
        sample_frames(path, 4)


def test_files_without_video_are_refused(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    with av.open(tmp_path / "audio.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    reasons = {
        "empty": "is empty",
        "page": "cannot be read",
        "audio": "only audio",
        "no": "No such",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{name}.mp4.*{reason}"):
            sample_frames(tmp_path / f"{name}.mp4", 4)


def test_limits(open_gop, monkeypatch):
    with pytest.raises(InputError, match="limits"):
        sample_frames(open_gop[0], 1025)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="64x48"):
        sample_frames(open_gop[0], 1)


def test_a_long_video_holds_little(tmp_path):
    path = write_clip(tmp_path / "a.mp4", frames=1500)
    tracemalloc.start()
    sampled = sample_frames(path, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sampled.duration == pytest.approx(60) and peak < 40 * sampled.pixels[0].nbytes


@pytest.mark.parametrize(
    "name", ["open/milk.mkv", "msvd/j2Dhf-xFUxU_13_20.avi", "msvd/klteYv1Uv9A_27_33.avi"]
)
def test_real_clips(reference, name):
    with av.open(reference / "videos" / name) as container:
        every = list(container.decode(video=0))
    middles = [every[(2 * t + 1) * len(every) // 16].to_ndarray(format="rgb24") for t in range(8)]
    assert np.array_equal(sample_frames(reference / "videos" / name, 8).pixels, middles)
