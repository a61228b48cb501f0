"""Classifies a folder of images with a saved run, into a CSV file. Its memory does not grow with the folder.

python -m tfpar.recipes.predict --run_dir=runs/flowers --images=new_photos --output=predictions.csv
"""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from tfpar.recipes import command, locations
from tfpar.recipes.classifier.scores import THRESHOLD

import tfpar

RUN_DIR = flags.DEFINE_string("run_dir", None, "The --output_dir of a finished training run.", required=True)
IMAGES = flags.DEFINE_string("images", None, "A folder of images, at any depth.", required=True)
OUTPUT = flags.DEFINE_string("output", "predictions.csv", "The file to write.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "The global batch.", lower_bound=1)


def main() -> None:
    run, output = locations.as_path(RUN_DIR.value), locations.as_path(OUTPUT.value)
    if not (run / "model.keras").is_file():
        raise ValueError(f"{run} has no model.keras. Pass the --output_dir of a run that has finished.")
    if not tfpar.init().is_chief:
        for _ in rows(run):
            pass
        return
    count = 0
    # Excel needs the byte order mark.
    with locations.drafting(output) as draft, draft.open("w", -1, "utf-8-sig", "backslashreplace", "") as file:
        table = csv.writer(file)
        table.writerow(["file", "class", "probability"])
        for row in rows(run):
            table.writerow(row)
            count += 1
    print(f"Classified {count} images. The results are in {output}")


def rows(run: Path) -> Iterator[list[str]]:
    """If an image can have several labels, a cell lists them with semicolons, the most probable first."""
    names = json.loads((run / "class_names.json").read_text(encoding="utf-8-sig"))
    interpolation = (locations.read_json(run / "run.json") or {}).get("interpolation", "bilinear")
    model = tfpar.load(run / "model.keras", compile=False)
    is_multi_label = getattr(model.layers[-1], "activation", None) is keras.activations.sigmoid
    _, *size, channels = model.input_shape
    to_grey = (lambda images, labels: (tf.image.rgb_to_grayscale(images), labels)) if channels == 1 else None
    root, chunk = locations.as_path(IMAGES.value), None
    for chunk in tfpar.data.image_chunks(root, size, BATCH_SIZE.value, augment=to_grey, interpolation=interpolation):
        for path, row in zip(chunk.paths, tfpar.predict(model, chunk), strict=True):
            chosen = np.argsort(-row)[: (row >= THRESHOLD).sum()] if is_multi_label else [row.argmax()]
            yield [
                as_text(str(Path(path).relative_to(chunk.root))),
                class_as_text("; ".join(names[index] for index in chosen)),
                "; ".join(f"{row[index]:.4f}" for index in chosen),
            ]
    if chunk is None:
        raise ValueError(f"{root} has no readable images. Check the path.")


def as_text(path: str) -> str:
    """A spreadsheet would take some names for a formula, number or date. After ./ it is still that path."""
    return path if re.fullmatch(r"\w.*\.[A-Za-z]\w{2,}", path, re.DOTALL) else f"./{path}"


def class_as_text(name: str) -> str:
    """A spreadsheet would run a formula, and change a name such as 007 or 3-4. It shows a plain number as it is."""
    is_changed = re.fullmatch(r"\.?\d[\d.,:/%eE+-]*", name) and not re.fullmatch(r"0|[1-9]\d{0,10}", name)
    return f"'{name}" if is_changed or name.lstrip().startswith(("=", "+", "-", "@")) else name


if __name__ == "__main__":
    command.run(main)
