"""The recipes' figures, and the choice of the best epoch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tfpar.recipes.classifier.scores import Scores
from tfpar.recipes.classifier.selection import Selection


def test_a_constant_answer_gets_chance_however_common_its_class():
    scores = Scores(np.repeat(range(4), [400, 12, 12, 12]), np.tile([0.6, 0.1, 0.1, 0.1, 0.1], (436, 1)))
    assert scores.accuracy > 0.91 and scores.score == 0.25
    figures = scores.per_class(list("abcde"))
    assert figures["b"] == {"images": 12, "recall": 0, "precision": None, "f1": 0} and figures["e"]["recall"] is None
    assert scores.confusions()[:, 0].tolist() == [400, 12, 12, 12, 0]


def test_the_worst_mistakes_come_first():
    scores = Scores(np.array([0, 0, 1, 1]), np.array([[0.4, 0.6], [0.99, 0.01], [0.9, 0.1], [0.3, 0.7]]))
    assert scores.worst_mistakes(9).tolist() == [2, 0]


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([0.1, 0.4, 0.6, 0.9])), min_size=1).filter(lambda x: max(x)[0])
)
def test_average_precision_is_the_area_under_the_steps_of_precision_and_recall(pairs):
    truth, probabilities = (np.array(each) for each in zip(*pairs, strict=True))
    area = sum(truth[probabilities >= t].mean() * truth[probabilities == t].sum() for t in set(probabilities))
    scores = Scores(np.stack([truth, 0 * truth], 1), np.stack([probabilities] * 2, 1))
    assert scores.score == pytest.approx(area / truth.sum())


@given(st.lists(st.sampled_from([0.2, 0.5, 0.9]), min_size=1, max_size=5))
def test_the_best_epoch_outlasts_a_restart_after_each(tmp_path_factory, scores):
    file = tmp_path_factory.mktemp("best") / "best.npz"
    for epoch, score in enumerate(scores):
        Selection(file, len(scores), 2, np.arange(100)).add(
            epoch, score, [np.full(index, epoch) for index in range(12)]
        )
    kept, best = (
        Selection(file, len(scores), 2, np.arange(100)),
        max(range(len(scores)), key=lambda epoch: (scores[epoch], epoch)),
    )
    assert kept.best_epoch == best and kept.scores.tolist() == scores
    assert [each.tolist() for each in kept.weights] == [[best] * index for index in range(12)]
    assert not kept.has_given_up(best + 1) and kept.has_given_up(best + 2)


def test_one_lucky_image_of_a_rare_class_does_not_decide(tmp_path):
    selection = Selection(tmp_path / "best.npz", 3, 0, np.repeat(range(4), [40, 1, 1, 1]))
    for epoch, score in enumerate([1.0, 0.75, 0.5]):
        selection.add(epoch, score, [])
    assert selection.best_epoch == 1
