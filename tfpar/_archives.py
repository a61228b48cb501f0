"""Reads from the middle of a zip file's uncompressed member. Python 3.11 would read all that comes before."""

import io
import os
import struct
import zipfile
from typing import IO, Any

_LENGTHS_IN_HEADER = 26  # where those of the name and of the extra field are


def start_of(member: zipfile.ZipInfo, file: IO[bytes]) -> int:
    file.seek(member.header_offset + _LENGTHS_IN_HEADER)
    return int(sum(struct.unpack("<HH", file.read(4)))) + file.tell()


class Member(io.RawIOBase):
    """One member of the open `file`, as a file."""

    def __init__(self, file: io.BufferedReader, member: zipfile.ZipInfo) -> None:
        self._file, self._start, self._size, self._position = file, start_of(member, file), member.file_size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer).cast("B")[: max(0, self._size - self._position)])
        self._position += count
        return count
