"""Marks ops while a step is traced. Gradients keep their op's tags, and so do the bodies of loops and branches."""

import contextlib
import re

import tensorflow as tf

from tfpar.compiler.ir.graph import Graph

OPTIMIZER = "optimizer"
UPDATE = "update"  # one variable's, by Keras's own rule, which does not depend on what is known of the batch
LOCAL_STATISTICS = "local"  # a BatchNorm that may normalise each batch shard by itself
COMPILED = "compiled"  # a function that the user asked XLA for

_MARK = re.compile(r"tag\.([a-z0-9]+)\.[^/]*/")


def tagged(tag: str) -> contextlib.AbstractContextManager[str]:
    """A tag has lower-case letters and digits."""
    return tf.name_scope(f"tag.{tag}.")


def untag_strings(graph: Graph) -> None:
    """A summary's name starts with the name scope in which it was made."""
    for node in graph.walk():
        if node.type == "Const" and node.output.dtype == tf.string and node.output.shape.rank == 0:
            text = node.attr("value").string_val[0].decode("latin-1") if node.attr("value").string_val else ""
            if _MARK.search(text):
                tensor = tf.make_tensor_proto(_MARK.sub("", text).encode("latin-1"))
                node.attrs = node.attrs | {"value": tf.compat.v1.AttrValue(tensor=tensor)}


def split_name(name: str) -> tuple[str, tuple[str, ...]]:
    """An op's name without its tags, and the tags."""
    return _MARK.sub("", name), tuple(_MARK.findall(name))
