"""The pkuseg library as a reference, and small pkuseg models with random weights."""

import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest

from cnewscls.text import pkuseg
from cnewscls.text.pkuseg import archive, cache, source

CORPUS = """\
北京 大学 的 学生 在 图书馆 看 书 。
中华人民共和国 成立 于 1949年 10月 1日 ， 首都 是 北京 。
人民 银行 宣布 下调 利率 ３．５％ ， 股票 市场 上涨 。
ＮＢＡ 球员 在 北京大学 体育馆 参加 比赛 ， 学生们 很 高兴 😀 。
中华 人民 热爱 和平 共和国 图书 市场经济 人民代表大会 a-b 𠀀𠀁 。
"""


class Reference:
    def __init__(self, folder):
        import spacy_pkuseg

        self.library = spacy_pkuseg.pkuseg(str(folder))

    def with_user_dict(self, path):
        import spacy_pkuseg

        other = copy.copy(self)
        other.library = copy.copy(self.library)
        other.library.preprocesser = spacy_pkuseg.Preprocesser(str(path))
        return other

    def check(self, segmenter, texts):
        """The words must be the library's. Returns how many texts differ by an exact tie of scores alone."""
        ties = 0
        found = segmenter.segment(pa.array(texts, pa.large_string())).to_lists()
        for text, words in zip(texts, found, strict=True):
            if words != self.library.cut(text):
                assert words == self._without_rounding().cut(text)
                ties += 1
        return ties

    def _without_rounding(self):
        """Weights of four decimals, times 10,000, add up exactly: this changes only how ties are broken."""
        exact = copy.copy(self.library)
        exact.model = copy.copy(exact.model)
        exact.model.w = np.rint(exact.model.w * 1e4)
        return exact


@pytest.fixture(scope="session")
def reference_for():
    return Reference


@pytest.fixture(scope="session")
def default_segmenter():
    return pkuseg.create(None, [])


@pytest.fixture(scope="session")
def default_reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    source.unpack_default(archive.checked_archive(), folder)
    reference = Reference(folder)
    for path in folder.iterdir():
        path.unlink()
    return reference


@pytest.fixture(scope="session")
def corpus_words():
    return CORPUS.split()


@pytest.fixture
def own_model(tmp_path, tmp_path_factory, monkeypatch):
    """Writes a model with the features that the library finds in CORPUS. Its tables go to a scratch cache."""
    from spacy_pkuseg.feature_extractor import FeatureExtractor

    scratch = tmp_path_factory.getbasetemp() / "cache"
    scratch.mkdir(exist_ok=True)
    monkeypatch.setattr(cache, "cache_folder", lambda: scratch)

    def write(decimals=4, pickled=False, tags=None, extra=None):
        folder = tmp_path / "news"
        folder.mkdir()
        (tmp_path / "corpus.txt").write_text(CORPUS, "utf-8")
        features = FeatureExtractor()
        features.build(str(tmp_path / "corpus.txt"))
        features.tag_to_idx = tags or features.tag_to_idx
        if extra:
            features.feature_to_idx[extra] = len(features.feature_to_idx)
        if pickled:
            content = {**vars(features), "unigram": sorted(features.unigram), "bigram": []}
            (folder / "features.pkl").write_bytes(pickle.dumps(content))
        else:
            features.save(str(folder))
        sizes = len(features.tag_to_idx), len(features.feature_to_idx)
        weights = np.random.default_rng(0).normal(0, 0.5, sizes[0] * sum(sizes))
        np.savez(folder / "weights.npz", sizes=sizes, w=weights.round(decimals))
        return folder

    return write
