import random

import numpy as np
import pytest

from cnewscls.text.reprints import stories
from cnewscls.text.rows import text_array


def written(count, length, seed=0):
    draw = random.Random(seed)
    return ["".join(chr(draw.randrange(0x4E00, 0x5200)) for _ in range(length)) for _ in range(count)]


def edited(text, seed=0):
    """With one character changed, and one more for each hundred."""
    draw, letters = random.Random(seed), list(text)
    for _ in range(1 + len(text) // 100):
        letters[draw.randrange(len(letters))] = chr(draw.randrange(0x6000, 0x7000))
    return "".join(letters)


def largest(texts):
    return np.unique(stories(text_array(texts)), return_counts=True)[1].max()


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("length", [19, 300, 10_000])
def test_reprints_are_one_story(count, length):
    texts = [
        copy
        for text in written(count, length)
        for copy in (
            f"{text}_晨报网",
            text,
            f"【转载】{text}",
            edited(text),
            f"{text[:9]}， {text[9:]}！",
            text,
        )
    ]
    found = stories(text_array(texts)).reshape(count, -1)
    assert (found == found[:, :1]).all()
    assert len(set(found[:, 0])) == count


@pytest.mark.parametrize("count", [8, 500])
@pytest.mark.parametrize("banner", [160, 1000])
def test_a_shared_banner_joins_no_stories(count, banner):
    assert largest([written(1, banner, 1)[0] + text for text in written(count, 16)]) == 1


def test_a_small_vocabulary_forms_no_large_group():
    words, draw = written(24, 2), random.Random(0)
    texts = {"".join(draw.sample(words, 6)) for _ in range(20_000)}
    assert largest(sorted(texts)) <= 5
    assert largest([written(1, 160, 1)[0] + text for text in sorted(texts)]) <= 5


def test_overlapping_texts_form_no_chain():
    [long] = written(1, 3000)
    assert largest([long[start : start + 100] for start in range(0, 2900, 10)]) <= 20


def test_a_story_with_hundreds_of_copies_is_not_taken_for_boilerplate():
    [story, *others] = written(300, 500)
    assert largest([f"{story}来源{number}" for number in range(200)] + others) == 200


def test_the_rows_order_does_not_matter():
    texts = [copy for text in written(50, 30) for copy in (text, edited(text), edited(edited(text), 1))]
    forwards, backwards = stories(text_array(texts)), stories(text_array(texts[::-1]))[::-1]
    assert [texts[row] for row in forwards] == [texts[::-1][row] for row in backwards]


def test_very_short_texts_are_one_story_only_if_equal():
    assert stories(text_array([])).tolist() == []
    assert stories(text_array(["涨", "跌", "涨", "", "股市大涨", "股市大跌"])).tolist() == [0, 1, 0, 3, 4, 5]
