"""A short stand-in for plain data that is equal in every process, which Python's `hash` is not."""

import zlib
from typing import Any


def repr_digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
