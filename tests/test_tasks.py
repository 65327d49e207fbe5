import pytest
import torch
from torch.nn import functional as F

from skipless.tasks import Classification, compare


def answers(*runs):
    return F.one_hot(torch.cat([torch.full((count,), answer) for answer, count in runs]), 2).float()


def test_paired_interval_worked_by_hand():
    # Of 98 images the teacher alone gets 7 right and the result alone 2: (8 + 3) / 100 − 0.05² = 0.1075.
    teacher, result = answers((0, 89), (0, 7), (1, 2)), answers((0, 89), (1, 7), (0, 2))
    comparison = compare(teacher, result, torch.zeros(98, dtype=torch.long))
    assert (comparison.drop, comparison.agreement) == pytest.approx((500 / 98, 8900 / 98))
    assert comparison.standard_error == pytest.approx(100 * (0.1075 / 100) ** 0.5)


def test_without_labels_the_loss_comes_from_the_teachers_probabilities():
    comparison = compare(torch.tensor([[0.9, 0.1], [0.6, 0.4]]).log(), answers((0, 1), (1, 1)), None)
    assert comparison.accuracy is None and comparison.drop == pytest.approx(10)


def test_outputs_that_are_not_numbers_count_as_wrong():
    teacher = answers((0, 10))
    assert compare(teacher, teacher * float("nan"), torch.zeros(10, dtype=torch.long)).drop == 100


def test_few_images_cannot_show_a_small_loss():
    can_verify = Classification().can_verify
    assert not can_verify(100, 1.0) and can_verify(200, 1.0) and can_verify(100, 3.0)
