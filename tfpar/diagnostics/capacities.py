"""A device's memory, as people write it, and its speed."""

import re

GIGABYTES = {"T4": 16, "V100": 16, "L4": 24, "A10": 24, "L40S": 48, "A100": 40, "H100": 80, "H200": 141}
# Nominal gigabytes a second. A GPU that is not named is assumed to be an A100.
_BANDWIDTHS = {"T4": 320, "V100": 900, "L4": 300, "A10": 600, "L40S": 864, "A100": 1555, "H100": 3350, "H200": 4800}
USABLE = 0.9  # of a device's memory; the rest goes to its runtime and to gaps


def parse(text: str) -> float:
    """The bytes of a size such as "24GB", or of a named GPU's memory."""
    if names_gpu(text):
        return GIGABYTES[text.upper()] * 1e9
    size = re.fullmatch(r"(\d+\.?\d*) *(?:([MG])(I?)B?)?", text.strip().upper())
    if not size or not float(size[1]):
        raise ValueError(f"{text!r} is no size such as 24GB, and none of {', '.join(GIGABYTES)}")
    return float(size[1]) * (1024 if size[3] else 1000) ** (2 if size[2] == "M" else 3)


def names_gpu(text: str | None) -> bool:
    return str(text).upper() in GIGABYTES


def bandwidth(text: str | None) -> float:
    """The bytes a second of a GPU's memory."""
    return 1e9 * _BANDWIDTHS.get(str(text).upper(), _BANDWIDTHS["A100"])
