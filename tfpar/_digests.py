"""Short stand-ins for plain data that are equal in every process, which Python's `hash` is not."""

import hashlib
import zlib


def repr_digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def hashed(value: object) -> str:
    """Long enough to name a file or a data set."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
