"""Makes the Fashion-MNIST sample in recipes/data from the whole data set.

python tools/make_sample.py /usr/share/datasets/fashion-mnist
"""

import argparse
from pathlib import Path

import numpy as np
from tfpar.recipes import idx

IMAGES_PER_CLASS = {"train": 500, "test": 100}
TARGET = Path(__file__).parent.parent / "recipes" / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder with Fashion-MNIST's four IDX files")
    source = parser.parse_args().source
    for split, count in IMAGES_PER_CLASS.items():
        images, labels = idx.load(source, split)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        prefix = split.replace("test", "t10k")
        idx.write(TARGET / f"{prefix}-images-idx3-ubyte.gz", images[chosen, ..., 0])
        idx.write(TARGET / f"{prefix}-labels-idx1-ubyte.gz", labels[chosen])


if __name__ == "__main__":
    main()
