"""Atomic file replacement through a temporary file and a rename."""

import errno
import fcntl
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

type PathLike = str | os.PathLike[str]

TEMP_FILE_PATTERN = re.compile(r"\.cmdpfast-([0-9a-f]{8}-)?[0-9a-f]{16}\.tmp")
LOCAL_PREFIX = f".cmdpfast-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")

# Some cluster file systems lock per host, so another host's file must also reach this age.
MIN_REMOTE_TEMP_FILE_AGE = 3600  # seconds since its last write


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` when the block exits without an exception.

    Until then, `path` is unchanged. Its permissions are kept, and a symbolic link is followed.

    With O_TMPFILE, the temporary file is unnamed until complete, so a killed writer leaves none. A
    named one is locked while its writer runs; after that, the directory's next write removes it.
    """
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device must not be replaced, and a directory raises the usual error.
        with Path(path).open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    _remove_stale_temp_files(target.parent)
    temp_path = target.with_name(f"{LOCAL_PREFIX}{os.urandom(8).hex()}.tmp")
    unnamed_file = _open_unnamed_file(target.parent)
    try:
        file = unnamed_file or _open_named_file(temp_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            if target.exists():
                target_stat = target.stat()
                for ids in [(-1, target_stat.st_gid), (target_stat.st_uid, -1)]:
                    with suppress(OSError):  # this user may be unable to set the group or owner
                        os.fchown(file.fileno(), *ids)
                os.fchmod(file.fileno(), stat.S_IMODE(target_stat.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed_file:
                os.link(DESCRIPTOR_DIRECTORY / str(file.fileno()), temp_path, follow_symlinks=True)
            temp_path.replace(target)  # before closing, which releases the lock
    finally:
        temp_path.unlink(missing_ok=True)


def _open_unnamed_file(directory: Path) -> BinaryIO | None:
    """Open a locked O_TMPFILE file, or return None if one cannot be created and linked."""
    if not (hasattr(os, "O_TMPFILE") and DESCRIPTOR_DIRECTORY.is_dir()):
        return None
    try:
        file = os.fdopen(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None
    _lock_file(file)
    return file


def _open_named_file(temp_path: Path) -> BinaryIO:
    """Create and lock a file at `temp_path`."""
    while True:
        file = temp_path.open("xb")
        _lock_file(file)
        if temp_path.exists():  # another writer may have removed it before it was locked
            return file
        file.close()


def _lock_file(file: BinaryIO) -> None:
    with suppress(OSError):  # without lock support, no temporary file counts as stale
        fcntl.flock(file, fcntl.LOCK_EX)


def _remove_stale_temp_files(directory: Path) -> None:
    """Remove each unlocked temporary file, whose writer has therefore terminated."""
    names = []
    with suppress(OSError):
        names = os.listdir(directory)  # noqa: PTH208 (a Path for each entry is much slower)
    for name in filter(TEMP_FILE_PATTERN.fullmatch, names):
        temp_path = directory / name
        with suppress(OSError), temp_path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            age = time.time() - temp_path.stat().st_mtime
            if name.startswith(LOCAL_PREFIX) or age > MIN_REMOTE_TEMP_FILE_AGE:
                temp_path.unlink()
