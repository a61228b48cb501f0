"""Fails any test in which tfpar adds a type of op that docs/contributing/gpu-ops.md does not list."""

import tfpar  # isort: skip  # it sets up the process, and must come before TensorFlow

import functools
import re
import sys
from pathlib import Path

import tensorflow as tf

PAGE = Path(__file__).parents[2] / "docs" / "contributing" / "gpu-ops.md"
_PACKAGE, _LIBRARIES = str(Path(tfpar.__file__).parent), (str(Path(tf.__file__).parent), functools.__file__)


def listed():
    """By section, the ops in the first column of its table."""
    sections = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    cells = {title: " ".join(re.findall(r"^\|(.*?)\|", text, re.MULTILINE)) for title, text in sections.items()}
    return {title: set(re.findall(r"`(\w+)`", text)) for title, text in cells.items()}


@functools.cache
def watch():
    known, create = set().union(*listed().values()), tf.Graph._create_op_internal

    def create_listed(graph, kind, *args, **kwargs):
        op = create(graph, kind, *args, **kwargs)
        if kind not in known and not graph._is_function(kind) and _is_added(op, sys._getframe(1)):
            raise AssertionError(f"tfpar adds {kind}. List it in {PAGE}; if a GPU can get it, read its kernel first.")
        return op

    tf.Graph._create_op_internal = create_listed


def _is_added(op, frame):
    while frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_name == "create_op":
        frame = frame.f_back
    if frame.f_code.co_name in ("run_op", "_plain"):  # they emit a node, which may be the user's own op
        traced = frame.f_locals["node"].origin.op
        return traced is None or traced.type != op.type
    if frame.f_code.co_qualname.startswith("_guarded."):  # it passes on the user's call on a sharded variable
        return False
    if frame.f_code.co_filename.endswith("model_files.py"):  # the step that `plan` makes for a user's model
        return False
    if frame.f_code.co_filename.startswith(f"{_PACKAGE}/data"):  # input pipelines run on the host
        return "GPU" in op.device
    return frame.f_code.co_filename.startswith(f"{_PACKAGE}/")
