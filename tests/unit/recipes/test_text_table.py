"""The text recipe finds a table's columns, or says how to name them."""

import numpy as np
import pandas as pd
import pytest
from tfpar.recipes import text_table


def read(tmp_path, content, text_columns=(), label_column="", task=None):
    (tmp_path / "t.csv").write_bytes(content.encode("utf-8-sig"))
    return text_table.read(str(tmp_path / "t.csv"), text_columns, label_column, task)


def test_texts_and_labels_stay_as_they_were_written(tmp_path):
    table = read(tmp_path, 'id;Text;Label\r\n1;"a;\nb";007\r\n2;NA;7\r\n3;é;7\r\n4;12;007\r\n')
    assert table.texts.tolist() == ["a;\nb", "NA", "é", "12"]
    assert [table.class_names[each] for each in table.labels] == ["007", "7", "7", "007"]


def test_labels_that_are_spelt_almost_alike_are_one_class(tmp_path):
    with pytest.warns(UserWarning, match="'GOOD.' as 'good'"):
        assert read(tmp_path, "text,label\na,good\nb,good\nc,GOOD.\nd,bad\n").labels.tolist() == [1, 1, 1, 0]


def test_without_labels_the_texts_are_continued(tmp_path):
    assert read(tmp_path, "poem\nOne two\nThree\n").class_names == []
    table = read(tmp_path, "q,a,label\nWhy?,So.,1\nHow?,Thus.,2\n", ["q", "a"], task="generate")
    assert table.texts.tolist() == ["Why?\nSo.", "How?\nThus."] and not table.class_names


def test_parquet_may_have_numbers_as_labels(tmp_path):
    pd.DataFrame({"text": [*"abcd"], "label": [1, 0, 0, 1]}).to_parquet(tmp_path / "t.parquet")
    table = text_table.read(str(tmp_path / "t.parquet"), [], "", None)
    assert table.class_names == ["0", "1"] and table.labels.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("q,a\nx,y\n", {}, r"--text_column.*\['q', 'a'\]"),
        ("text,stars\nx,1\n", {"task": "classify"}, "--label_column"),
        ("text,stars\nx,1\n", {"label_column": "star"}, "no column 'star'"),
        ("text,label\nx,1\ny,\n", {}, "'label' are empty, first in data row 2"),
        ("text,label\nx,1\ny,2\nz,3\n", {}, "3 class.*--task=generate"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **options)


def test_each_class_is_in_both_splits():
    labels = np.array([0] * 20 + [1] * 2 + [2])
    train, validation = text_table.Texts(np.arange(23), labels, [*"abc"]).split(0.1, seed=0)
    assert sorted([*train.texts, *validation.texts]) == [*range(23)]
    assert np.bincount(validation.labels).tolist() == [2, 1] and (train.labels == labels[train.texts]).all()
