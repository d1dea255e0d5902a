"""Open a model file, decompressing it in memory up to a size limit."""

import gzip
import io
import lzma
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cmdpfast._core.atomic_write import PathLike

MIN_DEFAULT_MAX_BYTES = 1 << 30
MAX_COMPRESSION_RATIO = 200  # of the default max_bytes to the file size, above that minimum
ARRAY_EXPANSION_RATIO = 10  # of a typical model's arrays to its decompressed file, at most
MAX_ARCHIVE_MEMBERS = 100_000
BLOCK_SIZE = 1 << 20

GZIP_MAGIC, XZ_MAGIC, TAR_MAGIC = b"\x1f\x8b", b"\xfd7zXZ\0", b"ustar"
TAR_MAGIC_OFFSET = 257
LIMIT_MESSAGE = "the limit of {:,.0f} bytes; if you trust the file, increase max_bytes"
type _File = io.BufferedIOBase


class FormatError(ValueError):
    """A file is corrupt, inconsistent, too large or of an unsupported type."""


@dataclass
class SourceFile:
    """A file's decompressed bytes, and the memory budget for the sizes that it declares."""

    file: io.BufferedReader | io.BytesIO
    size: int
    byte_limit: float
    reserved_bytes: int = 0

    def reserve_memory(self, size: int, location: str, description: str) -> None:
        """Count `size` bytes against the limit, before allocating data that the file omits."""
        self.reserved_bytes += size
        if self.reserved_bytes > self.byte_limit + ARRAY_EXPANSION_RATIO * self.size:
            excess = LIMIT_MESSAGE.format(self.byte_limit)
            raise FormatError(f"{location}: {description} would exceed {excess}")

    def fill_array(self, array: NDArray[Any], offset: int) -> NDArray[Any]:
        """Read into the 1-D `array` from byte `offset`, and return it."""
        self.file.seek(offset)
        if self.file.readinto(array.view("u1")) != array.nbytes:
            raise FormatError(f"byte {offset:,}: the file was truncated while it was being read")
        return array

    def list_members(self) -> dict[str, range] | None:
        """The byte range of each regular file in a tar archive; None if this is no archive."""
        self.file.seek(TAR_MAGIC_OFFSET)
        magic = self.file.read(len(TAR_MAGIC) + 3)
        self.file.seek(0)
        if not (magic.startswith(TAR_MAGIC) and b"\0" in magic):
            return None
        spans, location = {}, "the start of the archive"
        try:
            archive = tarfile.TarFile(fileobj=_BoundedReader(self.file))  # type: ignore[arg-type]
            for count, member in enumerate(archive):
                location = f"member {member.name!r}"
                if not 0 <= member.size <= self.size - member.offset_data:
                    raise ValueError(f"member data are shorter than size={member.size:,} bytes")
                if member.issparse() or not (member.isreg() or member.isdir()):
                    raise ValueError(f"links and special files are not supported: {member.name!r}")
                if count == MAX_ARCHIVE_MEMBERS:
                    raise ValueError(f"member count exceeds {MAX_ARCHIVE_MEMBERS:,}")
                if member.isreg():
                    name = posixpath.normpath("/" + member.name).lstrip("/")
                    spans[name] = range(member.offset_data, member.offset_data + member.size)
                location = f"after {location}"
            # tarfile treats a missing or corrupt header as the end, which would lose members.
            self.file.seek(archive.offset)
            if self.file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("expected a member header or the end-of-archive marker")
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            cause = f"the archive is truncated, corrupt or unsupported ({error})"
            raise FormatError(f"{location}: {cause}") from error
        return spans


class _BoundedReader:
    """Bounds tarfile's reads, which would allocate any size that an extended header declares."""

    def __init__(self, file: _File) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= BLOCK_SIZE:
            raise ValueError(f"header size {size:,} is outside 0 to {BLOCK_SIZE:,} bytes")
        return self._file.read(size)


@contextmanager
def open_source(path: PathLike, max_bytes: float | None, name: str = "") -> Iterator[SourceFile]:
    """Open `path`. A FormatError raised in the block is prefixed with `name`, or else `path`."""
    if max_bytes is not None and not (isinstance(max_bytes, Real) and max_bytes > 0):
        raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}")
    with Path(path).open("rb") as opened, io.BytesIO() as decompressed:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        head = file.read(len(XZ_MAGIC))
        size = file.seek(0, os.SEEK_END)
        limit = _compute_byte_limit(size, max_bytes)
        file.seek(0)
        try:
            if head.startswith((GZIP_MAGIC, XZ_MAGIC)):
                with gzip.open(file) if head.startswith(GZIP_MAGIC) else lzma.open(file) as stream:
                    size = _decompress_file(file, stream, decompressed, max_bytes)
                file = decompressed
                file.seek(0)
            yield SourceFile(file, size, limit)
        except FormatError as error:
            raise FormatError(f"{name or os.fspath(path)}, {error}") from error.__cause__


def _compute_byte_limit(size: int, max_bytes: float | None) -> float:
    return max_bytes or max(MIN_DEFAULT_MAX_BYTES, MAX_COMPRESSION_RATIO * size)


def _decompress_file(file: _File, stream: _File, output: _File, max_bytes: float | None) -> int:
    """Copy `stream`, which decompresses `file`, to `output`, and return its size."""
    try:
        while block := stream.read(BLOCK_SIZE):
            # Relative to the bytes read so far, so any decompression bomb fails early.
            limit = _compute_byte_limit(file.tell(), max_bytes)
            if output.tell() + len(block) > limit:
                excess = LIMIT_MESSAGE.format(limit)
                raise FormatError(f"byte {file.tell():,}: decompressed size exceeds {excess}")
            output.write(block)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        cause = f"the compressed data are truncated or corrupt ({error})"
        raise FormatError(f"before byte {file.tell():,}: {cause}") from error
    return output.tell()
