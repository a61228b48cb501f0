"""A device's memory, as people write it."""

import re

GIGABYTES = {"T4": 16, "V100": 16, "L4": 24, "A10": 24, "L40S": 48, "A100": 40, "H100": 80, "H200": 141}
USABLE = 0.9  # of a device's memory; the rest goes to its runtime and to gaps


def parse(text: str) -> float:
    """In bytes."""
    if text.upper() in GIGABYTES:
        return GIGABYTES[text.upper()] * 1e9
    size = re.fullmatch(r"(\d+\.?\d*) *(?:([MG])(I?)B?)?", text.strip().upper())
    if not size or not float(size[1]):
        raise ValueError(f"{text!r} is no size such as 24GB, and none of {', '.join(GIGABYTES)}")
    return float(size[1]) * (1024 if size[3] else 1000) ** (2 if size[2] == "M" else 3)
