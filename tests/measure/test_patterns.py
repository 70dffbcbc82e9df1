import numpy as np
import pytest

from tuner._measure.patterns import describe_pattern

s = np.s_
PATTERNS = {
    "all over": [s[:]],
    "every row from 96 on": [s[96:]],
    "every column from 64 on": [s[:, 64:]],
    "the last tile, every row from 96 on by every column from 64 on": [s[96:, 64:]],
    "both edges, every row from 96 on and every column from 64 on": [s[96:], s[:, 64:]],
    "rows 16 to 31 by columns 0 to 15": [s[16:32, :16]],
    "row 5 by column 7": [s[5, 7]],
    "column 1 of every 2": [s[:, 1::2]],
    "rows 14 to 15 of every 16": [s[14::16], s[15::16]],
    "rows 3, 50, 60": [s[3], s[50], s[60]],
    "scattered over 3 rows and 3 columns": [s[1, 2], s[30, 40], s[77, 9]],
}


@pytest.mark.parametrize("words", PATTERNS)
def test_the_wrong_elements_shape_is_named(words):
    wrong = np.zeros((100, 70), bool)
    for part in PATTERNS[words]:
        wrong[part] = True
    assert describe_pattern(wrong.tobytes(), 100, 70) == words


def test_a_few_elements_may_be_right_by_chance_and_a_batch_says_which_products():
    wrong = np.zeros((3, 100, 70), bool)
    wrong[1:, 96:] = np.random.default_rng(0).random((2, 4, 70)) < 0.95
    assert describe_pattern(wrong.tobytes(), 100, 70) == "every row from 96 on, in every product from 1 on"
