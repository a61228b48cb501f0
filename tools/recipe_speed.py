"""Times the image recipe and a plain PyTorch script on the same JPEGs, in turns.

python tools/recipe_speed.py --peers PYTHON --photos FOLDER

PYTHON has torch and torchvision. FOLDER has a folder of images for each class, which are enlarged to 500x375.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

BATCH_SIZE = 32


def enlarge(source: Path, target: Path, count: int) -> None:
    files = sorted(source.glob("*/*"))
    for split, total in ("train", count), ("val", count // 20), ("test", count // 20):
        for index in np.linspace(0, len(files) - 1, total).astype(int):
            (folder := target / split / files[index].parent.name).mkdir(parents=True, exist_ok=True)
            Image.open(files[index]).convert("RGB").resize((500, 375)).save(folder / f"{index}.jpg", quality=90)


def seconds_of(command: list[str]) -> tuple[float, float]:
    """Of the median epoch between the first and the last, and of the whole process."""
    started, marks = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        marks += (time.perf_counter() for line in process.stdout if re.match(r"Epoch \d+/", line))
    if process.returncode:
        sys.exit(f"{command} failed.")
    return float(np.median(np.diff(marks)[1:])), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", required=True)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--images", type=int, default=640)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="float32", choices=["float32", "mixed_bfloat16"])
    options = parser.parse_args()
    shared = {"image_size": options.size, "epochs": options.epochs, "batch_size": BATCH_SIZE}
    shared["precision"] = options.precision
    times: dict[str, list[tuple[float, float]]] = {"tfpar": [], "PyTorch": []}
    with tempfile.TemporaryDirectory() as scratch:
        enlarge(options.photos, photos := Path(scratch, "photos"), options.images)
        recipe = [sys.executable, "-u", "-m", "tfpar.recipes.image_classification", f"--dataset={photos}"]
        recipe += ["--model=resnet18", "--augment=strong", *(f"--{name}={value}" for name, value in shared.items())]
        script = [options.peers, Path(__file__).parent / "contests/torch_recipe.py", photos / "train", *shared.values()]
        for number in range(options.rounds):
            os.environ["TFPAR_CACHE"] = f"{scratch}/cache{number}"  # so that each round tunes and compiles
            times["tfpar"].append(seconds_of([*recipe, f"--output_dir={scratch}/run{number}"]))
            times["PyTorch"].append(seconds_of([*map(str, script)]))
    for name, rounds in times.items():
        epoch, whole = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {options.images / epoch:.1f} images a second once warm; the whole process took {whole:.0f} s")


if __name__ == "__main__":
    main()
