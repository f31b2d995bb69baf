import unicodedata

import numpy as np

from cnewscls.cli.tables import print_metrics
from cnewscls.evaluation.metrics import measure


def printed(capsys, labels, gold=None):
    print_metrics(measure(np.array(gold or labels), np.eye(len(labels)), labels))
    return capsys.readouterr().out


def width(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


def test_wide_tables_of_chinese_labels_are_aligned_and_whole_in_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    labels = ["IT", *("房地产" * (1 + number % 4) + str(number) for number in range(30))]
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
