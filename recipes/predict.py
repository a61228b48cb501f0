"""Classifies a folder of images with a saved run, into a CSV file.

python -m tfpar.recipes.predict --run_dir=runs/flowers --images=new_photos --output=predictions.csv
"""

import csv
import io
import json
import re
from pathlib import Path

import tensorflow as tf
from absl import flags
from tfpar.recipes import command, locations

import tfpar

RUN_DIR = flags.DEFINE_string("run_dir", None, "The --output_dir of a finished training run.", required=True)
IMAGES = flags.DEFINE_string("images", None, "A folder of images, at any depth.", required=True)
OUTPUT = flags.DEFINE_string("output", "predictions.csv", "The file to write.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "The global batch.", lower_bound=1)


def main() -> None:
    run, root = locations.as_path(RUN_DIR.value), locations.as_path(IMAGES.value)
    if not (run / "model.keras").is_file():
        raise ValueError(f"{run} has no model.keras. Pass the --output_dir of a run that has finished.")
    names = json.loads((run / "class_names.json").read_text(encoding="utf-8-sig"))
    model = tfpar.load(run / "model.keras", compile=False)
    _, height, width, channels = model.input_shape
    to_grey = (lambda images, labels: (tf.image.rgb_to_grayscale(images), labels)) if channels == 1 else None
    size = height, width
    images = tfpar.data.image_folder(root, size, BATCH_SIZE.value, labelled=False, cache=None, augment=to_grey)
    probabilities = tfpar.predict(model, images)
    if not tfpar.init().is_chief:
        return
    table = csv.writer(text := io.StringIO(newline=""))
    table.writerow(["file", "class", "probability"])
    for path, row in zip(images.paths, probabilities, strict=True):
        name = as_text(str(Path(path).relative_to(images.root)))
        table.writerow([name, no_formula(names[row.argmax()]), f"{row.max():.4f}"])
    output = locations.as_path(OUTPUT.value)
    locations.write(output, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the byte order mark
    print(f"Classified {len(images.paths)} images. The results are in {output}")


def as_text(path: str) -> str:
    """A spreadsheet would take some names for a formula, number or date. After ./ it is still that path."""
    return path if re.fullmatch(r"\w.*\.[A-Za-z]\w{2,}", path, re.DOTALL) else f"./{path}"


def no_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


if __name__ == "__main__":
    command.run(main)
