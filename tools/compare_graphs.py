"""Shows whether the working tree runs the same TensorFlow graphs as an earlier commit, names aside.

    tools/run tools/compare_graphs.py COMMIT

It trains and evaluates ten varied steps on one replica and on three, through the public interface, and records each
graph that is called. An op is known by its type, attributes, device, inputs and control inputs.
"""

import argparse
import collections
import graphlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROWS = 22  # in batches of 10, the last leaves one of three replicas without rows
NAMES = ("_class", "shared_name", "_user_specified_name", "debug_name", "token", "_gradient_op_type")


def steps():
    """By name: the layers, the input, the optimizer and the options."""
    import keras
    import numpy as np
    from keras import layers

    random = np.random.RandomState(0)
    table, images, ids = random.rand(ROWS, 64), random.rand(ROWS, 8, 8, 3), random.randint(0, 9, (ROWS, 6))
    table, images = table.astype("float32"), images.astype("float32")

    def mlp():
        return [layers.Dense(256, "relu"), layers.Dropout(0.2), layers.Dense(256, "gelu", name="wide")]

    def cnn():
        block = [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(8, 1)]
        return [*block, layers.BatchNormalization(), layers.GlobalAveragePooling2D()]

    def attention():
        tokens = keras.Input([6, 16])
        attended = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 8, dropout=0.1)(tokens, tokens))
        return [layers.Embedding(9, 16), keras.Model(tokens, layers.Dense(16)(attended)), layers.Flatten()]

    return {
        "mlp": (mlp, table, "adam", {}),
        "cnn with batch norm": (cnn, images, "sgd", {}),
        "cnn under xla": (cnn, images, "rmsprop", {"xla": "model", "compression": "float16"}),
        "masked lstm": (lambda: [layers.Embedding(9, 8, mask_zero=True), layers.LSTM(8)], ids, "adam", {}),
        "gru, elementwise xla": (lambda: [layers.Embedding(9, 8), layers.GRU(8)], ids, "sgd", {"xla": "elementwise"}),
        "attention, recomputed": (attention, ids, "adamw", {"recompute": True}),
        "large table": (lambda: [layers.Embedding(50_000, 16), layers.Flatten()], ids, "adam", {}),
        "micro-batches": (mlp, table, "lamb", {"micro_batch_size": 2}),
        "fsdp": (mlp, table, "adam", {"shard": "all"}),
        "tensor parallel": (mlp, table, "adam", {"shard": ["wide"]}),
    }


def digest(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()[:12]


def ops_of(nodes, library, arguments=()):
    """The type and digest of each op, those of the functions that they call included."""
    known, found = {name: digest(index) for index, name in enumerate(arguments)}, []

    def of_function(name):
        function = library[name]
        inner, digests = ops_of(function.node_def, library, [each.name for each in function.signature.input_arg])
        found.extend(inner)
        results = [function.ret[each.name].split(":", 1) for each in function.signature.output_arg]
        return sorted(inner), [(digests[source], port) for source, *port in results]

    by_name = {node.name: node for node in nodes}
    places = {node.name: index for index, node in enumerate(node for node in nodes if node.op == "Placeholder")}
    sources = {node.name: [each.lstrip("^").split(":")[0] for each in node.input] for node in nodes}
    for node in filter(None, map(by_name.get, graphlib.TopologicalSorter(sources).static_order())):
        inputs = [(known[name], port) for name, *port in (each.split(":", 1) for each in node.input if each[0] != "^")]
        awaited = sorted(known[each[1:]] for each in node.input if each[0] == "^")
        attributes = {
            name: [of_function(each.name) for each in [value.func, *value.list.func] if each.name]
            or value.SerializeToString(deterministic=True)
            for name, value in sorted(node.attr.items())
            if name not in NAMES
        }
        known[node.name] = digest(node.op, node.device, inputs, awaited, attributes, places.get(node.name))
        found.append(f"{node.op} {known[node.name]}")
    return found, known


def record(path):
    import tfpar  # isort: skip  # it sets up the process, and must come before TensorFlow

    import keras
    import numpy as np
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    called, call, graphs = {}, ConcreteFunction._call_flat, {}
    ConcreteFunction._call_flat = lambda self, *args, **more: call(called.setdefault(id(self), self), *args, **more)
    warnings.simplefilter("ignore")
    assert Path(tfpar.__file__).is_relative_to(os.environ["PYTHONPATH"]), "another tfpar was imported"
    tfpar.init()
    for name, (make, x, optimizer, options) in steps().items():
        keras.utils.set_random_seed(1)
        model = keras.Sequential(
            [keras.Input(x.shape[1:], dtype=x.dtype.name), *make(), keras.layers.Dense(3, "softmax")]
        )
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        called.clear()
        data, options = (x, np.arange(ROWS) % 3), {"xla": "off", "steps_per_call": 2} | options
        tfpar.fit(model, *data, batch_size=10, validation_data=data, verbose=0, **options)
        protos = [each.graph.as_graph_def() for each in called.values()]
        libraries = [{each.signature.name: each for each in proto.library.function} for proto in protos]
        graphs[name] = [
            op for proto, library in zip(protos, libraries, strict=True) for op in ops_of(proto.node, library)[0]
        ]
    path.write_text(json.dumps(graphs))


def recorded(tree, replicas):
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPATH": str(tree), "TFPAR_CACHE": folder, "TF_CPP_MIN_LOG_LEVEL": "3"}
        launcher = ["-m", "tfpar", "launch", "-n", str(replicas), "--backend", "mirrored"] if replicas > 1 else []
        command = [sys.executable, *launcher, str(Path(__file__).resolve()), "--record", f"{folder}/graphs.json"]
        done = subprocess.run(command, env=os.environ | variables, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return json.loads(Path(folder, "graphs.json").read_text())


def compare(commit):
    differing = 0
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit, "tfpar"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for replicas in 1, 3:
            before, after = recorded(earlier, replicas), recorded(ROOT, replicas)
            for name in before:
                old, new = collections.Counter(before[name]), collections.Counter(after[name])
                kinds = ", ".join([*dict.fromkeys(op.split()[0] for op in (new - old) + (old - new))][:4])
                verdict = f"DIFFERENT, from {kinds} on" if kinds else "the same"
                print(f"{name}, on {replicas}: {old.total()} ops, then {new.total()}: {verdict}")
                differing += old != new
    return differing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("commit", nargs="?")
    choice.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.exit(record(options.record) if options.record else bool(compare(options.commit)))
