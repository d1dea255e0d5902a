"""File writes are atomic."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import child
from cmdpfast._core import atomic_write as atomic_write_module
from cmdpfast._core.atomic_write import atomic_write


@pytest.fixture(autouse=True, params=["unnamed", "named"])
def temp_file_kind(request, monkeypatch):
    """Temporary files are named on a file system without O_TMPFILE, such as NFS."""
    if request.param == "named":
        monkeypatch.setattr(atomic_write_module, "_open_unnamed_file", lambda _: None)
    return request.param


def write_file(path, content, error=None):
    with atomic_write(path) as file:
        file.write(content)
        if error is not None:
            raise error


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path, error):
    path = tmp_path / "model"
    write_file(path, b"old")
    with pytest.raises(error):
        write_file(path, b"new", error)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_permissions_and_links_survive(tmp_path):
    path, link, reference = tmp_path / "model", tmp_path / "link", tmp_path / "plain"
    write_file(path, b"old")
    reference.touch()
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    write_file(link, b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/model'"):
        write_file(tmp_path / "absent" / "model", b"")
    with pytest.raises(IsADirectoryError):
        write_file(tmp_path, b"")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_bytes)
        write_file(pipe, b"through")
    assert read.result() == b"through"
    assert pipe.is_fifo()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may change a file's owner")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    path = tmp_path / "shared"
    path.write_bytes(b"old")
    os.chown(path, 1234, 2345)
    with atomic_write(path) as file:
        file.write(b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 2345)


def save_and_kill(path, temp_file_kind, killed_in):
    """Save in a child process that gets SIGKILL when it calls the function `killed_in` of os."""
    script = f"""
        import os, signal
        from cmdpfast._core import atomic_write as atomic_write_module
        if {temp_file_kind == "named"}:
            atomic_write_module._open_unnamed_file = lambda _: None
        os.{killed_in} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cf.save(gallery.two_state(), {str(path)!r})
    """
    result = subprocess.run(child.build_command(script), timeout=child.TIMEOUT, check=False)
    assert result.returncode == -signal.SIGKILL


@pytest.mark.parametrize("killed_in", ["fsync", "replace"])
def test_killed_save_leaves_no_permanent_temp_file(tmp_path, temp_file_kind, killed_in):
    path = tmp_path / "model"
    write_file(path, b"old")
    save_and_kill(path, temp_file_kind, killed_in)
    assert path.read_bytes() == b"old"
    is_unnamed = (temp_file_kind, killed_in, sys.platform) == ("unnamed", "fsync", "linux")
    assert len(list(tmp_path.iterdir())) == (1 if is_unnamed else 2)
    write_file(tmp_path / "other", b"new")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model", "other"]


def test_locked_temp_files_and_other_files_are_not_removed(tmp_path):
    (tmp_path / ".cmdpfast-notes.tmp").touch()
    with atomic_write(tmp_path / "first") as file:
        file.write(b"first")
        write_file(tmp_path / "second", b"second")
    contents = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert contents == {".cmdpfast-notes.tmp": b"", "first": b"first", "second": b"second"}


def test_temp_file_of_another_host_is_removed_only_when_old(tmp_path):
    temp_path = tmp_path / f".cmdpfast-{'0' * 8}-{'0' * 16}.tmp"
    temp_path.touch()
    write_file(tmp_path / "model", b"")
    assert temp_path.exists()
    os.utime(temp_path, (0, 0))
    write_file(tmp_path / "model", b"")
    assert not temp_path.exists()


def test_concurrent_writers_all_succeed(tmp_path):
    contents = [bytes([index]) * 1000 for index in range(100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_file(tmp_path / "model", content), contents))
    assert [file.read_bytes() in contents for file in tmp_path.iterdir()] == [True]
