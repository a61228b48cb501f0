"""DALI pipelines in a job. Each image's label is its number."""

import keras
import numpy as np
from PIL import Image

import tfpar
from promises.base import check, shared_folder

COUNT = 11


def photos(root):
    for number in range(COUNT):
        (root / f"{number:02d}").mkdir(parents=True)
        Image.new("RGB", (8 + number, 8), (20 * number, 0, 9)).save(root / f"{number:02d}" / "photo.png")
    return root


def reading(root, batch_size, size=(4, 4), **reader):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch_size, num_threads=1, device_id=None, seed=3)
    def images():
        files, labels = fn.readers.file(file_root=str(root), **reader)
        pixels = fn.decoders.image(files, device="cpu")
        return (fn.resize(pixels, size=size) if size else pixels) / 255, labels

    return images()


def small_model():
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(COUNT, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@check(workers=2)
def dali_is_read_in_full_or_in_shards(job):
    root = shared_folder("dali")
    with job.chief_first():
        photos(root) if job.is_chief else None
    ((images, labels),) = tfpar.data.pipeline(reading(root, COUNT))
    # The shards are examples 0 to 4 and 5 to 10, and the workers swap them for the second pass.
    joined = [[0, 1, 5, 6], [2, 3, 7, 8], [4, 9, 10], [5, 6, 0, 1], [7, 8, 2, 3], [9, 10, 4]]
    in_order = np.split(np.arange(COUNT), [4, 8]) * 2
    for reader, batches in ({}, in_order), ({"shard_id": job.rank, "num_shards": 2}, joined):
        model, twin = small_model(), small_model()
        tfpar.fit(model, tfpar.data.pipeline(reading(root, 3, **reader), 4), epochs=2, verbose=0)
        for rows in batches:
            twin.train_on_batch(images[rows], labels[rows])
        np.testing.assert_allclose(model.get_weights()[0], twin.get_weights()[0], atol=2e-6)
