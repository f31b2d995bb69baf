import json
import random

import numpy as np
import pytest

import cnewscls
from cnewscls.evaluation.explain import blanked, explain, find_phrases, text_array
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.scoring import RuntimeOptions
from tests.conftest import read_sample


def mean_log_odds(scorer, texts, labels):
    probabilities = scorer.score(text_array(texts)).probabilities.astype(np.float64)
    own = np.array(labels)[:, None] == np.array(scorer.labels)
    return np.log(probabilities[own] / probabilities.sum(axis=1, where=~own)).mean()


def moved(spans, length, chance):
    """Spans of the same sizes, at random places."""
    sizes = chance.sample([end - start for start, end in spans], len(spans))
    gaps = sorted(chance.choices(range(length - sum(sizes) + 1), k=len(sizes)))
    return [(gap + sum(sizes[:place]), gap + sum(sizes[: place + 1])) for place, gap in enumerate(gaps)]


@pytest.mark.parametrize("arch", ["textrnn", "textrnn-att", "textrcnn", "ngram", "cascade"])
def test_removing_the_named_words_lowers_the_score_more_than_removing_random_ones(scorer_of, arch):
    scorer, chance = scorer_of(arch), random.Random(0)
    labels, texts = zip(*read_sample("test"), strict=True)
    named, at_random = [], []
    for label, text in zip(labels, texts, strict=True):
        explanation = explain(scorer, text, label)
        spans = [span for reason in explanation.reasons[:3] for span in reason.spans]
        named.append(blanked(explanation.text, spans))
        at_random.append(blanked(explanation.text, moved(spans, len(explanation.text), chance)))
    whole = mean_log_odds(scorer, texts, labels)
    fall, random_fall = (whole - mean_log_odds(scorer, left, labels) for left in (named, at_random))
    assert fall > 1.5 * random_fall > 0


@pytest.mark.parametrize(("arch", "joint"), [("ngram", ""), ("textrcnn", " ")])
def test_the_one_word_that_decides_a_label_is_named_whole(write_csv, tmp_path, arch, joint):
    keys = {"体育": "篮球", "财经": "股票", "科技": "iPhone"}
    filler, chance = ["今天", "记者", "报道", "城市", "方面", "消息", "已经", "可能"], random.Random(0)
    rows = [
        (label, joint.join(chance.sample([key, *chance.sample(filler, 4)], 5)))
        for label, key in [*keys.items()] * 40
    ]
    small = {"embedding_dim": 16, "hidden_size": 8, "epochs": 4, "learning_rate": 0.03}
    cnewscls.train(
        train=[write_csv(rows)], model=tmp_path / "model", arch=arch, segmenter="whitespace", **small
    )
    cnewscls.export_onnx(tmp_path / "model")
    scorer = Scorer.load(tmp_path / "model", RuntimeOptions(device="cpu"))
    for label, key in keys.items():
        explanation = explain(scorer, joint.join(["<b>今天</b>", key, "😀", "记者", key, "报道"]), label)
        first = explanation.reasons[0]
        assert [first.word, *(explanation.text[start:end] for start, end in first.spans)] == [key.lower()] * 3


@pytest.mark.parametrize(
    ("text", "weights", "words"),
    [
        ("的房地产商", "05661", ["房地产", "商"]),
        ("募基金和基金", "566066", ["募", "基金", "基金"]),
        ("哈哈哈", "333", ["哈哈", "哈"]),
    ],
)
def test_heavy_neighbours_make_a_word_that_is_cut_the_same_way_each_time(text, weights, words):
    spans = find_phrases(text, {(at, at + 1): int(weight) for at, weight in enumerate(weights)})
    assert [text[start:end] for start, end in sorted(spans)] == words


def test_a_long_text_is_examined_as_far_as_the_limit_or_the_model_reads(scorer_of, sample_rows):
    label, text = sample_rows[0]
    long = text * 100 + "完"
    assert explain(scorer_of("ngram"), long, label).text == f"{long[:1500]} {long[-500:]}"
    assert explain(scorer_of("textrnn-att"), long, label).text == f"{long[:600]} {long[-200:]}"


def test_predict_gives_every_text_the_same_keys(invoke, tiny_model, sample_rows):
    label, text = sample_rows[0]
    result = invoke(
        "predict", text, "球", "。", " ", "--model", tiny_model, "--explain", "--json", "--top-k", 99
    )
    article, _, mark, blank = entries = json.loads(result.stdout, parse_constant=pytest.fail)
    assert all(entry.keys() == article.keys() for entry in entries)
    confidences = [rank["confidence"] for rank in article["top"]]
    assert (article["label"], article["confidence"]) == (label, max(confidences))
    assert confidences == sorted(confidences, reverse=True)
    assert sum(confidences) == pytest.approx(1, abs=1e-5)
    assert article["words"][0]["word"] in text
    assert (mark["status"], mark["words"]) == ("unsure", [])
    assert (blank["status"], blank["label"], blank["top"], blank["words"]) == ("empty", None, [], [])


def test_predict_explains_without_torch(run_cli, tiny_cascade, sample_rows):
    label, text = sample_rows[0]
    result = run_cli(
        "predict", text, "", "--explain", "--model", tiny_cascade, env={"PYTHONPROFILEIMPORTTIME": 1}
    )
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[0], lines[1].split()[1], lines[-1]) == (
        0,
        text,
        label,
        "  no label: empty",
    )
    assert lines[4].startswith("  because of: ")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported


def test_predict_names_a_text_from_a_terminal_of_another_encoding(invoke, tiny_model):
    result = invoke(
        "predict", "体育", "体育".encode("gbk").decode(errors="surrogateescape"), "--model", tiny_model
    )
    assert result.exit_code == 2
    assert "Text 2 is not valid UTF-8" in result.stderr
