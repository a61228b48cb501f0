"""Points an error in a replica's graph at the line of the step that made the op."""

import re
import traceback

import tensorflow as tf

from tfpar.graph.ir import Graph

# TensorFlow names the op, and shows the stack at which it was emitted.
_STACK = re.compile(
    r"Detected at node (\S+) defined at \(most recent call last\):\n(?:<stack traces unavailable>\n|(?:  .*\n|\n)*)"
)


def with_users_lines(error: tf.errors.OpError, graph: Graph) -> tf.errors.OpError:
    traced = {node.origin.name: node.origin.op for node in graph.walk() if node.origin.op is not None}

    def restated(match: re.Match[str]) -> str:
        name = max((name for name in traced if name in match[1]), key=len, default=None)
        if name is None:
            return match[0]
        frames = traceback.format_list(list(traced[name].traceback))
        return f"Detected at node {name} defined at (most recent call last):\n{''.join(frames)}\n"

    message = _STACK.sub(restated, error.message)
    if message == error.message or type(error) is tf.errors.OpError:
        return error
    return type(error)(error.node_def, error.op, message).with_traceback(error.__traceback__)
