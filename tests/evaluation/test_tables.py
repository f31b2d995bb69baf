import unicodedata

import numpy as np

from cnewscls.cli.tables import print_metrics
from cnewscls.evaluation.metrics import measure
from cnewscls.task import Task
from tests.conftest import one_each


def printed(capsys, labels, gold=None):
    print_metrics(measure(one_each(gold or labels), np.eye(len(labels)), Task(tuple(labels))))
    return capsys.readouterr().out


def width(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


def test_wide_tables_of_chinese_labels_are_aligned_and_whole_in_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    labels = ["IT", *("房地产" * (1 + number % 4) + str(number) for number in range(19))]
    classes, confusion, _ = (block.splitlines() for block in printed(capsys, labels).split("\n\n"))
    assert len(set(map(width, classes))) == len(set(map(width, confusion[1:]))) == 1
    assert confusion[1].split() == [line.split()[0] for line in classes[1:]] == labels


def test_labels_are_neither_markup_nor_terminal_commands(capsys):
    out = printed(capsys, ["[bold]a[/]", ":smile:", "b\x1b[2J\nc"])
    assert out.count("[bold]a[/]") == out.count(":smile:") == out.count("b [2J c") == 3


def test_unknown_and_absent_classes_are_named(capsys):
    out = printed(capsys, ["体育", "财经"], gold=["体育", "星座"])
    assert "unknown to the model count as wrong (1 row): 星座." in out
    assert "left out of macro F1: 财经." in out


def test_with_sixty_classes_the_most_confused_pairs_replace_the_matrix(capsys):
    labels = [f"类{number}" for number in range(60)]
    assert "\nNo class was taken for another.\n" in printed(capsys, labels)
    out = printed(capsys, labels, gold=["类1", *labels[1:]])
    classes, confusion, _ = (block.splitlines() for block in out.split("\n\n"))
    assert [line.split()[0] for line in classes[1:]] == labels
    assert confusion[0] == "The most confused pairs of classes, with 1 of the 1 row labelled wrongly."
    assert [line.split() for line in confusion[2:]] == [["类1", "类0", "1", "50.00%"]]


def test_a_thousand_classes_print_their_weakest_classes_and_commonest_mistakes(capsys):
    labels = [f"类{number}" for number in range(1000)]
    gold, answers = np.array([*labels, *labels[:30], *["类999"] * 3]), [*range(1000), *range(1, 31), 7, 7, 7]
    print_metrics(measure(one_each(gold), np.eye(1000)[answers], Task(tuple(labels))))
    classes, confusion, _ = (block.splitlines() for block in capsys.readouterr().out.split("\n\n"))
    assert (len(classes), len(confusion)) == (62, 22)
    assert [line.split()[0] for line in classes[1:3]] == ["类7", "类999"]
    assert classes[-1].startswith("The 60 of 1,000 classes with the lowest F1.")
    assert "with 22 of the 33 rows" in confusion[0]
    assert confusion[2].split() == ["类999", "类7", "3", "75.00%"]
