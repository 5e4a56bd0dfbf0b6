import multiprocessing
import os
import resource
import signal

import numpy as np
import pytest
from safetensors.numpy import save_file

from stvqa.errors import InputError
from stvqa.storage import check_output, replacing, write_json


def test_two_writers_each_write_a_whole_file(tmp_path):
    path = tmp_path / "a.txt"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first" and list(tmp_path.iterdir()) == [path]


def test_weights_get_the_permissions_of_a_plain_file(tmp_path):
    (tmp_path / "plain").touch()
    with replacing(tmp_path / "weights.safetensors") as scratch:
        save_file({"w": np.ones(2)}, scratch)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.json").symlink_to("elsewhere/real.json")
    write_json(tmp_path / "link.json", 1)
    assert (tmp_path / "link.json").is_symlink()
    assert (tmp_path / "elsewhere/real.json").read_text() == "1\n"


def test_a_failure_names_the_file(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path.name} cannot be written: it is a folder"):
        write_json(tmp_path, 1)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="a.json cannot be written: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, usual[1]))
        try:
            write_json(tmp_path / "a.json", "more than four bytes")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.iterdir())


def die_writing(path):
    with replacing(path) as scratch:
        scratch.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


def test_what_kills_leave_does_not_pile_up(tmp_path):
    path = tmp_path / ("long" * 60)
    for _ in range(3):
        child = multiprocessing.get_context("fork").Process(target=die_writing, args=(path,))
        child.start()
        child.join()
        assert len(list(tmp_path.iterdir())) == 1
    write_json(path, 1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("out.csv", "must end in .json"),
        (".", "a folder"),
        ("test.json", "one of the inputs"),
        ("link.json", "one of the inputs"),
        ("test.json/out.json", "not a folder"),
    ],
)
def test_an_output_is_checked_early(tmp_path, name, reason):
    (tmp_path / "test.json").touch()
    (tmp_path / "link.json").symlink_to("test.json")
    inputs = [tmp_path / "missing.json", tmp_path / "test.json"]
    with pytest.raises(InputError, match=reason):
        check_output(tmp_path / name, [".json"], inputs)
    check_output(tmp_path / "new/OUT.JSON", [".json"], inputs)
