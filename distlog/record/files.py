"""The run record on disk: a file of checksummed frames for each attempt. See docs/run-folder.md."""

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from distlog.record import codec
from distlog.record.entries import Stored

FORMAT_VERSION = 1
SIGNATURE = b"distlog record %d\n" % FORMAT_VERSION
_FIELDS = struct.Struct("<II")  # the payload's length and checksum
_CHECK = struct.Struct("<I")  # of those fields: a damaged length must not pass for a file that was cut short
_decode = codec.decoder(list[Stored])


class RecordError(ValueError):
    """A run folder that cannot be read."""


def attempt_file(folder: Path, number: int) -> Path:
    return folder / "record" / f"{number:06d}.bin"


def attempt_files(folder: Path) -> list[Path]:
    return sorted((folder / "record").glob("[0-9]" * 6 + ".bin"))


def frame(entries: Sequence[Stored]) -> bytes:
    payload = codec.encode(entries)
    fields = _FIELDS.pack(len(payload), zlib.crc32(payload))
    return fields + _CHECK.pack(zlib.crc32(fields)) + payload


def read_entries(path: Path) -> Iterator[Stored]:
    """Every entry of one attempt. An unfinished last frame is normal: the job is running, or was killed."""
    with path.open("rb") as file:
        signature = file.readline(64)
        if not SIGNATURE.startswith(signature):
            raise RecordError(_wrong_signature(path, signature))
        while len(header := file.read(_FIELDS.size + _CHECK.size)) == _FIELDS.size + _CHECK.size:
            damaged = f"{path} is damaged at byte {file.tell() - len(header)}"
            fields, check = header[: _FIELDS.size], header[_FIELDS.size :]
            if check != _CHECK.pack(zlib.crc32(fields)):
                # After a machine's crash, a file can be longer than what had reached its disk.
                if not (header + file.read()).strip(b"\0"):
                    return
                raise RecordError(f"{damaged}: the frame's header fails its checksum")
            length, checksum = _FIELDS.unpack(fields)
            payload = file.read(length)
            if len(payload) < length:
                return
            if zlib.crc32(payload) != checksum:
                raise RecordError(f"{damaged}: the frame fails its checksum")
            try:
                entries = _decode(payload)
            except ValueError as error:
                raise RecordError(f"{damaged}: {error}") from None
            yield from entries


def _wrong_signature(path: Path, signature: bytes) -> str:
    if version := re.fullmatch(rb"distlog record (\d+)\n", signature):
        return (
            f"{path} has format version {int(version[1])}, and this distlog reads up to version "
            f"{FORMAT_VERSION}: upgrade distlog"
        )
    return f"{path} is not a distlog record"
