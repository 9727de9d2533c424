"""Tests that atomic writes preserve modes, owners, symlinks and pipes."""

import os
import stat

import pytest

from ddim_demo.utils.atomic_write import check_writable, write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    output = tmp_path / "output"
    output.write_bytes(b"old")
    output.chmod(mode)
    write_atomically(output, b"new")
    assert (output.read_bytes(), get_mode(output)) == (b"new", mode)


def test_new_file_gets_the_default_mode(tmp_path):
    (tmp_path / "expected").touch()
    write_atomically(tmp_path / "output", b"new")
    assert get_mode(tmp_path / "output") == get_mode(tmp_path / "expected")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_replaced_file_keeps_its_owner_and_group(tmp_path):
    output = tmp_path / "output"
    output.touch()
    os.chown(output, 1234, 5678)
    write_atomically(output, b"new")
    assert (output.stat().st_uid, output.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("target_exists", [True, False])
def test_symlink_is_preserved_and_its_target_is_written(tmp_path, target_exists):
    target, link = tmp_path / "slides/figure.png", tmp_path / "link.png"
    target.parent.mkdir()
    link.symlink_to("slides/figure.png")
    if target_exists:
        target.touch(0o600)
    check_writable(link)
    assert target.exists() == target_exists
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert not target_exists or get_mode(target) == 0o600
    assert sorted(tmp_path.rglob("*")) == [link, target.parent, target]


def test_symlink_loop_is_reported_and_preserved(tmp_path):
    link = tmp_path / "loop.png"
    link.symlink_to(link)
    with pytest.raises(OSError, match=r"loop\.png cannot be written"):
        check_writable(link)
    with pytest.raises(OSError, match=r"loop\.png cannot be written"):
        write_atomically(link, b"new")
    assert link.is_symlink()


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_writable(pipe)
        write_atomically(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()
