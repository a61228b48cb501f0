"""`tfpar.data.image_table`: label files as people save them."""

import csv
import io
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tfpar.data import image_table

FILES = ["pics/a.png", "pics/B.PNG", "pics/é 1.png", "pics/0012.png"]
CLEAN = "file,label\npics/a.png,cat\npics/B.PNG,café\npics/é 1.png,cat\npics/0012.png,NA\n"
EXPECTED = dict(zip(FILES, ["cat", "café", "cat", "NA"], strict=True))
SEVERAL = dict(zip(FILES, [["cat"], ["cat", "dog"], ["dog"], ["cat", "dog", "hen"]], strict=True))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    (root / "pics").mkdir()
    for number, name in enumerate(FILES):
        Image.new("RGB", (8, 8), (number,) * 3).save(root / name)
    return root


def load(root, content, **options):
    (root / "labels").write_bytes(content.encode() if isinstance(content, str) else content)
    return image_table(root / "labels", 8, 4, shuffle=False, **options)


def labels_by_file(data):
    names = np.array(data.class_names, object)
    labels = [names[each] if data.labels.ndim == 1 else list(names[each > 0]) for each in data.labels]
    return {path.removeprefix(f"{data.root}/"): label for path, label in zip(data.paths, labels, strict=True)}


def table(header, cells, delimiter=","):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([header, *([file, *row] for file, row in zip(FILES, cells, strict=True))])
    return text.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "byte order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "other names": CLEAN.replace("file,label", "Image Path,CLASS"),
    "unknown names": CLEAN.replace("file,label", "Datei,Tier"),
    "no header": CLEAN.partition("\n")[2],
    "title": f"My photos, 2024\n\n{CLEAN},\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "backslashes": CLEAN.replace("pics/", ".\\Pics\\"),
    "drive": CLEAN.replace("pics/", "C:\\Users\\me\\pics\\"),
    "no suffixes": CLEAN.replace(".png", "").replace(".PNG", ""),
    "joined": CLEAN.replace("pics/B", "file,label\npics/B"),
    "index and notes": pd.DataFrame({"notes": "a, b", "path": FILES, "species": [*EXPECTED.values()]}).to_csv(),
    "parquet": pd.DataFrame({"label": pd.Categorical([*EXPECTED.values()]), "file": FILES}).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_one_label_for_each_image(root, name):
    data = load(root, SAVED[name])
    assert labels_by_file(data) == EXPECTED and data.class_names == ["NA", "café", "cat"]
    ((images, labels),) = data
    assert images[:, 0, 0, 0].numpy().tolist() == [0, 1, 2, 3] and labels.numpy().tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize(
    "content",
    [
        *(table(["file", "tags"], [[mark.join(each)] for each in SEVERAL.values()]) for mark in (";", "|", ", ", " ")),
        table(["file", "label"], [[",".join(each)] for each in SEVERAL.values()], ";"),
        table(["file", "label"], [[each] for each in SEVERAL.values()]),
        table(["file", "dog", "cat", "hen", "Notes"], [[0, 1, 0, "?"], [1, 1, 0], ["TRUE", 0, 0], [1.0, 1, 1]]),
        pd.DataFrame({"file": FILES, "labels": [*SEVERAL.values()]}).to_parquet(),
    ],
    ids=range(8),
)
def test_several_labels_for_an_image(root, content):
    data = load(root, content)
    assert labels_by_file(data) == SEVERAL and next(iter(data))[1].shape == (4, 3)
    assert sum(len(each.paths) for each in data.split(0.5)) == 4


def test_a_name_with_a_comma_or_a_space_is_one_label(root):
    names = ["tench, Tinca tinca", "hot dog", "dog", "hot pot"]
    assert load(root, table(["file", "labels"], zip(names))).class_names == sorted(names)
    assert "a;b" in load(root, table(["file", "label"], zip(["a;b", "a", "b", "c"])), label_separator="").class_names


def test_numbers_keep_their_order_and_case_is_merged(root):
    assert load(root, table(["file", "label"], zip([10, 9, "007", 2]))).class_names == ["2", "007", "9", "10"]
    assert load(root, table(["file", "label"], zip([10.0, 9.0, "2E+00", 2]))).class_names == ["2", "9", "10"]
    with pytest.warns(UserWarning, match="'Cat.' as 'cat'"):
        assert load(root, table(["file", "label"], zip(["cat", "Cat.", "cat", "A"]))).class_names == ["A", "cat"]


def test_a_split_column_keeps_test_rows_out_of_training(root):
    content = table(["file", "label", "Split"], [["a", "Train"], ["b", "val"], ["b", "train"], ["c", "TEST"]])
    train, test = load(root, content), load(root, content, split="test")
    assert labels_by_file(train) == {FILES[0]: "a", FILES[2]: "b"} and labels_by_file(test) == {FILES[3]: "c"}
    assert train.class_names == test.class_names and train.split_names == ["test", "train", "validation"]
    with pytest.raises(ValueError, match="no rows of the split 'test'"):
        load(root, CLEAN, split="test")


def test_repeated_rows_and_broken_images_are_left_out_with_a_warning(root):
    (root / "empty.jpg").touch()
    (root / "notes.txt").write_text("no image")
    with pytest.warns(UserWarning, match="1 row.s. of .* repeat"), pytest.warns(UserWarning, match="2 image.s. cannot"):
        data = load(root, f"{CLEAN}pics/a.png,cat\nempty.jpg,cat\nnotes.txt,cat\n")
    assert labels_by_file(data) == EXPECTED and len(data.skipped) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("\npics/B.PNG", "\n\npics/gone.png"), r"1 files are not in .*\n  row 4: 'pics/gone.png'"),
        (CLEAN.replace("café", " "), r"labels are empty.*\n  row 3"),
        (CLEAN.replace("café", "cat,dog"), "Row 3 .* more cells"),
        (CLEAN.replace("café", '"café').replace("NA", 'NA"'), r"stray quote.*\n  row 3"),
        (CLEAN.replace("café", '"café'), "Check its quotes"),
        (f"{CLEAN}pics/a.png,dog\n", r"one file other labels.*\n  row 2.*\n  row 6"),
        (table(["file", "label", "split"], [["a", "train"]] * 3 + [["b", "later"]]), r"splits are not.*\n  row 5"),
        (table(["file", "a", "b"], [[0, 1]] * 3 + [[1, ""]]), r"under 'b' are not 0 or 1.*\n  row 5"),
        (table(["file", "animal", "blurred", "dark"], [["cat", 0, 1]] * 4), "not clear .* label_column"),
        (table(["file", "label", "Label"], [["a", "b"]] * 4), "not clear"),
        (table(["file", "label"], zip([1, 2, "NaN", 1])), r"not numbers like the others.*\n  row 4"),
        (CLEAN.replace("café", "#N/A"), r"empty or errors.*\n  row 3"),
        ("file,label\n", "no rows"),
        ("", "fewer than two columns"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
        (SAVED["parquet"][:-9], "damaged"),
    ],
    ids=range(16),
)
def test_bad_tables(root, content, message):
    with pytest.raises(ValueError, match=message):
        load(root, content)


@given(
    st.lists(st.text("abé狗泵兜箔ß=+@'\"\\<&0", min_size=1, max_size=6), min_size=4, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_labels_stay_text(root, labels, delimiter, encoding):
    with warnings.catch_warnings(action="error"):
        data = load(root, table(["file", "label"], zip(labels), delimiter).encode(encoding))
    assert [*labels_by_file(data).values()] == labels
