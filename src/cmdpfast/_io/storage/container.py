"""The bytes of a saved file: a preamble, a JSON header, and raw arrays with their checksums."""

import io
import json
import math
import mmap
import re
import struct
import sys
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_validation import set_read_only
from cmdpfast._io.formats.source import FormatError, SourceFile

FORMAT_VERSION = 6
MAGIC = b"\x89CMDP\r\n\x1a"  # a text-mode transfer would alter it
PREAMBLE = struct.Struct("<8sIIQ")  # magic number, version, header CRC-32, header length
ALIGNMENT = 64

UNSIGNED_TYPES = ("uint8", "uint16", "uint32", "uint64")
INTEGER_TYPES = ("int8", "int16", "int32", "int64", *UNSIGNED_TYPES)
NUMERIC_TYPES = ("bool", *INTEGER_TYPES, "float16", "float32", "float64")
MAX_NDIM = 3
JSON_EXPANSION = 30  # the most bytes of Python objects that one byte of JSON decodes to
MIN_THREADED_CHECKSUM_BYTES = 1 << 18  # a smaller array does not repay a task for the worker
CHECKSUM_MESSAGE = "checksum mismatch; the file is corrupt"


class _Extent(NamedTuple):
    dtype: np.dtype[Any]
    shape: list[int]
    start: int
    stop: int
    checksum: int


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def write_container(file: BinaryIO, objects: str, arrays: Sequence[NDArray[Any]]) -> None:
    """`objects` is JSON, and the arrays are contiguous and in native byte order."""
    blocks = [_convert_byte_order(array).reshape(-1).view(np.uint8).data for array in arrays]
    entries, offset = [], 0
    for array, block in zip(arrays, blocks, strict=True):
        name = f"text{array.itemsize // 4}" if array.dtype.kind == "U" else array.dtype.name
        checksum = zlib.crc32(block)
        entries.append({"type": name, "shape": array.shape, "offset": offset, "crc32": checksum})
        offset = _align_offset(offset + array.nbytes)
    header = f'{{"objects":{objects},"arrays":{to_json(entries)}}}'.encode(errors="surrogatepass")
    size = file.write(PREAMBLE.pack(MAGIC, FORMAT_VERSION, zlib.crc32(header), len(header)))
    size += file.write(header)
    for block in blocks:
        size += file.write(bytes(_align_offset(size) - size))
        size += file.write(block)


@contextmanager
def read_container(source: SourceFile, mapped: bool) -> Iterator[tuple[int, Any, list[Any]]]:
    """Yield the format version, the header's unvalidated records, and the arrays.

    Checksums are compared on exit. A mismatch supersedes any exception raised in the block.
    """
    version, header = _read_header(source)
    extents = _compute_extents(header["arrays"], source.file.tell(), source.size)
    if mapped:
        mapping = mmap.mmap(source.file.fileno(), source.size, access=mmap.ACCESS_READ)
        content = np.frombuffer(mapping, np.uint8)
    with ThreadPoolExecutor(1) as pool:
        blocks, futures = [], {}
        for index, (_, _, start, stop, _) in enumerate(extents):
            block = content[start:stop] if mapped else np.empty(stop - start, np.uint8)
            blocks.append(block if mapped else set_read_only(source.fill_array(block, start)))
            if len(block) >= MIN_THREADED_CHECKSUM_BYTES:
                futures[index] = pool.submit(zlib.crc32, block.data)
        try:
            arrays = [_decode_array(block, extents[k], k) for k, block in enumerate(blocks)]
            yield version, header["objects"], arrays
        finally:
            # In reverse order, this thread computes the checksums that the worker has not started.
            for index, extent in reversed(list(enumerate(extents))):
                started = index in futures and not futures[index].cancel()
                checksum = futures[index].result() if started else zlib.crc32(blocks[index].data)
                if checksum != extent.checksum:
                    location = f"array {index}, from byte {extent.start:,}"
                    raise FormatError(f"{location}: {CHECKSUM_MESSAGE}")


def _read_header(source: SourceFile) -> tuple[int, dict[str, Any]]:
    preamble = source.file.read(PREAMBLE.size)
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        hint = "for other formats, use read_csv, read_drn, read_prism or read_umb"
        raise FormatError(f"byte 0: not a cmdpfast.save file (magic {preamble[:8]!r}); {hint}")
    if len(preamble) < PREAMBLE.size:
        raise FormatError(f"byte {len(preamble)}: the file is truncated before its header")
    _, version, checksum, length = PREAMBLE.unpack(preamble)
    if not 1 <= version <= FORMAT_VERSION:
        cause = f"newer than version {FORMAT_VERSION}, which this release reads; upgrade cmdpfast"
        raise FormatError(f"byte 8: format version {version} is {cause if version else 'unknown'}")
    if length > source.size - PREAMBLE.size:
        raise FormatError(f"the header: the file is truncated within its {length:,} bytes")
    if isinstance(source.file, io.BytesIO):
        source.reserve_memory(JSON_EXPANSION * length, "the header", "its contents")
    text = source.file.read(length)
    if zlib.crc32(text) != checksum:
        raise FormatError(f"the header: {CHECKSUM_MESSAGE}")
    try:
        header = json.loads(text.decode(errors="surrogatepass"), parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the header: invalid JSON ({error})") from error
    match header:
        case {"objects": list(), "arrays": list()} if len(header) == 2:
            return version, header
    raise FormatError(f"the header: expected the lists 'objects' and 'arrays', not {header!r:.60}")


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _compute_extents(entries: list[Any], stop: int, file_size: int) -> list[_Extent]:
    """The disjoint byte ranges of the arrays, which follow the header's end offset `stop`."""
    extents, base = [], _align_offset(stop)
    for index, entry in enumerate(entries):
        location, start = f"array {index}", _align_offset(stop)
        if not isinstance(entry, dict) or entry.keys() != {"type", "shape", "offset", "crc32"}:
            raise FormatError(f"{location}: its keys must be type, shape, offset, crc32: {entry!r}")
        name, shape = entry["type"], entry["shape"]
        if name not in NUMERIC_TYPES and not re.fullmatch("text[1-9][0-9]{0,7}", str(name)):
            raise FormatError(f"{location}: unknown type {name!r:.40}")
        dtype = np.dtype(name.replace("text", "U"))
        is_list = isinstance(shape, list) and 1 <= len(shape) <= MAX_NDIM
        is_shape = is_list and all(type(length) is int and length >= 0 for length in shape)
        if not (is_shape and dtype.itemsize * math.prod(filter(None, shape)) < 2**63):
            raise FormatError(f"{location}: {shape!r:.60} is not a valid shape")
        if entry["offset"] != start - base:
            raise FormatError(f"{location}: offset {entry['offset']!r} must be {start - base}")
        stop = start + dtype.itemsize * math.prod(shape)
        if stop > file_size:
            sizes = f"it has {file_size:,} bytes, expected at least {stop:,}"
            raise FormatError(f"{location}: the file is truncated: {sizes}")
        extents.append(_Extent(dtype, shape, start, stop, entry["crc32"]))
    if stop != file_size:
        raise FormatError(f"byte {stop:,}: {file_size - stop:,} trailing bytes after the arrays")
    return extents


def _decode_array(block: NDArray[np.uint8], extent: _Extent, index: int) -> NDArray[Any]:
    """View `block` as a typed array. NumPy does not validate booleans or code points itself."""
    if extent.dtype.kind == "b" and block.max(initial=0) > 1:
        raise FormatError(f"array {index}: boolean value {block.max()} is neither 0 nor 1")
    if extent.dtype.kind == "U" and block.view("<u4").max(initial=0) > sys.maxunicode:
        raise FormatError(f"array {index}: code point {block.view('<u4').max():#x} is not Unicode")
    return _convert_byte_order(block.view(extent.dtype).reshape(extent.shape))


def _convert_byte_order(array: NDArray[Any]) -> NDArray[Any]:
    """Convert between native and little-endian byte order."""
    return array if sys.byteorder == "little" else set_read_only(array.byteswap())


def _align_offset(offset: int) -> int:
    return offset + -offset % ALIGNMENT
