"""`tfpar.data.image_folder`, on folders as people keep them."""

import io
import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from tfpar.data import image_chunks, image_folder

# Four corners of different greys, on a picture that is wider than high.
CORNERS = np.array([[250, 30], [110, 180]], np.uint8)
GREY = Image.fromarray(np.kron(CORNERS, np.ones((160, 240), np.uint8)))


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_a_camera_stores_it(orientation):
    exif = Image.Exif()
    exif[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    stored = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(GREY, "PNG", exif=exif))))
    exif[274] = orientation
    return encoded(stored.convert("RGB"), "JPEG", exif=exif)


FILES = {f"turned {n}.JPG": as_a_camera_stores_it(n) for n in range(1, 9)} | {
    "deep/er/still/ко́т [2].jpeg": encoded(GREY.convert("CMYK"), "JPEG"),
    os.fsdecode(b"latin\xe9.jpg"): encoded(GREY, "JPEG", progressive=True),
    "with a trailer.jpg": encoded(GREY, "JPEG") + b"motion photo",
    "no extension": encoded(GREY.convert("LA"), "PNG"),
    "png really.jpg": encoded(GREY.convert("P"), "PNG"),
    "sixteen.tiff": encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "TIFF"),
    "float.tif": encoded(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"),
    "a.webp": encoded(GREY, "WEBP"),
    "a.gif": encoded(GREY, "GIF"),
    "a.bmp": encoded(GREY, "BMP"),
}
LITTER = (
    ".DS_Store",
    "cat/._a.jpg",
    "cat/Thumbs.db",
    "cat/readme.txt",
    "__MACOSX/cat/a.jpg",
    "cat/@eaDir/a.jpg",
    ".git/a.jpg",
)


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def pets(root, cats=4, dogs=4):
    counts = {"cat": cats, "dog": dogs}
    return write(
        root,
        {f"{name}/{n}.png": encoded(GREY.resize((8, 8)), "PNG") for name in counts for n in range(counts[name])},
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_kind_of_file_loads_as_a_viewer_shows_it(tmp_path):
    write(tmp_path, {f"cat/{name}": data for name, data in FILES.items()} | dict.fromkeys(LITTER, b"litter"))
    write(tmp_path, {"Zoe\u0308/clear.png": encoded(Image.new("RGBA", (9, 9)), "PNG")})
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    data = image_folder(tmp_path, (16, 24), batch_size=99, shuffle=False)
    ((images, labels),) = data
    assert data.class_names == ["Zoë", "cat"] and data.skipped == []
    assert labels.numpy().tolist() == [0] + [1] * len(FILES) and (images[0].numpy() == 255).all()
    for path, image in zip(data.paths[1:], images.numpy()[1:], strict=True):
        assert np.abs(image[4::8, 6::12] - CORNERS[..., None]).max() < 6, path


def test_unreadable_files_are_named_once_and_left_out(tmp_path):
    jpeg, png = encoded(GREY, "JPEG"), encoded(GREY, "PNG")
    broken = {
        "cat/empty.jpg": b"",
        "cat/half.jpg": jpeg[: len(jpeg) // 2],
        "dog/half.png": png[:-40],
        "dog/huge.png": png,
    }
    root = write(pets(tmp_path), broken)
    with pytest.warns(UserWarning, match=r"(?s)empty\.jpg.*480x320 is over the limit of 100,000") as caught:
        data = image_folder(root, 8, max_pixels=100_000)
    assert len(caught) == 1 and data.skipped == [str(root / name) for name in broken]
    assert sum(len(labels) for _, labels in data) == 8
    with pytest.raises(ValueError, match=r"half\.jpg"):
        image_folder(root, strict=True)


@pytest.mark.parametrize("cache", [None, "memory"])
def test_a_shuffled_pass_has_every_image_once_with_its_own_label(tmp_path, cache):
    write(tmp_path, {f"{shade % 3}/{shade}.png": encoded(Image.new("L", (4, 4), shade), "PNG") for shade in range(37)})
    batches = list(image_folder(tmp_path, 4, batch_size=10, cache=cache))
    pairs = [(int(image[0, 0, 0]), int(label)) for batch in batches for image, label in zip(*batch, strict=True)]
    assert [len(labels) for _, labels in batches] == [10, 10, 10, 7]
    assert pairs != sorted(pairs) == [(shade, shade % 3) for shade in range(37)]


def test_the_validation_split_is_stratified_and_seeded(tmp_path):
    root = pets(tmp_path, cats=20, dogs=5)
    training, validation = image_folder(root, 8, validation_split=0.2, seed=1)
    assert np.bincount(validation.labels).tolist() == [4, 1] and len({*training.paths, *validation.paths}) == 25
    assert image_folder(root, 8, validation_split=0.2, seed=1, subset="validation").paths == validation.paths
    assert image_folder(root, 8, validation_split=0.2, seed=2, subset="validation").paths != validation.paths


def test_a_changed_photo_is_not_served_from_the_disk_cache(tmp_path):
    def first_pixel():
        return int(next(iter(image_folder(root, 8, shuffle=False, cache="disk")))[0][0, 0, 0, 0])

    root = pets(tmp_path / "pets")
    assert first_pixel() == first_pixel() > 200 and len(list(tmp_path.glob("cache/data/*/checksums.json"))) == 1
    write(root, {"cat/0.png": encoded(Image.new("L", (8, 8)), "PNG")})
    assert first_pixel() == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "is empty"), ({"a.jpg": b""}, "no class folders"), ({"cat/a.txt": b""}, "no readable images")],
)
def test_a_folder_without_classes_is_explained(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        image_folder(write(tmp_path, files))


def test_chunks_hold_few_images_and_together_all(tmp_path, monkeypatch):
    monkeypatch.setattr("tfpar.data.images.image_folder._CHUNK", 3)
    chunks = list(image_chunks(pets(tmp_path, cats=5), 4, 2))
    assert [len(each.paths) for each in chunks] == [4, 4, 1]
    whole = image_folder(tmp_path, 4, 9, shuffle=False)
    assert [path for each in chunks for path in each.paths] == whole.paths
    np.testing.assert_array_equal(np.concatenate([x for each in chunks for x, _ in each]), next(iter(whole))[0])


def test_bicubic_enlarging_is_sharper_and_has_its_own_cache(tmp_path):
    Image.fromarray(CORNERS).save(write(tmp_path, {"a/1.png": b""}) / "a/1.png")
    soft, sharp = (
        next(iter(image_folder(tmp_path, 8, cache="disk", interpolation=i)))[0] for i in ("bilinear", "bicubic")
    )
    assert np.ptp(sharp) > np.ptp(soft)
