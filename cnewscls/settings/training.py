"""What `train` takes. A setting whose default is None follows the data: see `training/defaults.py`."""

import os
import tomllib
from dataclasses import dataclass
from typing import Any

from cnewscls.errors import UsageError
from cnewscls.settings.fields import setting
from cnewscls.settings.scoring import check_device
from cnewscls.settings.segmenting import SegmenterOptions

ARCHITECTURES = ("textrnn", "textrnn-att", "textrcnn", "ngram")
BY_DATA = "  [default: follows the data]"


@dataclass(frozen=True)
class TrainSettings(SegmenterOptions):
    train: tuple[str, ...] = setting(
        (), "A labelled file or folder; repeatable.  [default: cnews/cnews.train.txt]", metavar="PATH"
    )
    val: str | None = setting(None, "Validation data.  [default: a tenth of --train]", metavar="PATH")
    test: str | None = setting(None, "Data to score the finished model on.", metavar="PATH")
    arch: str = setting("textrnn-att", "The model.", choices=ARCHITECTURES)
    cascade: bool = setting(False, "Put an n-gram model first; only its unsure rows reach the network.")
    network_share: float | None = setting(
        None, "The most rows that a cascade may pass on, as a fraction." + BY_DATA, low=0, high=1
    )
    init_from: str | None = setting(None, "Go on from this model's weights and labels.", metavar="MODEL")
    vectors: str | None = setting(None, "Start embeddings from a word2vec text file.", metavar="FILE")
    class_weights: str = setting(
        "none", "balanced makes each class count alike.", choices=("none", "balanced")
    )
    clean: bool = setting(True, "Strip HTML, and fold full-width and Traditional characters.")
    seed: int = setting(0, "The same seed gives the same model on a CPU.", low=0, high=2**32 - 1)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", metavar="DEVICE")

    cell: str = setting("lstm", "The recurrent cell.", choices=("lstm", "gru", "rnn"))
    layers: int = setting(1, "Recurrent layers.", low=1)
    embedding_dim: int | None = setting(None, "Embedding size.  [default: 64, or that of --vectors]", low=1)
    hidden_size: int | None = setting(
        None, "State size of each direction.  [default: 64; 32 in a cascade]", low=1
    )
    projection: int = setting(0, "TextRCNN: project to this size, with tanh; 0 for ReLU alone.", low=0)
    dropout: float | None = setting(
        None, "On embeddings, between layers and after pooling." + BY_DATA, low=0, high=0.99
    )
    vocab_size: int = setting(50_000, "The most words to know.", low=1)
    min_count: int | None = setting(None, "Know only words seen this often." + BY_DATA, low=1)
    max_chars: int | None = setting(None, "Characters read of a text.  [default: 800; ngram: 10000]", low=1)
    max_tokens: int | None = setting(None, "Words that a network reads of those.  [default: all]", low=1)
    window: int | None = setting(
        None, "Train on random runs of this many words; 0 for whole texts." + BY_DATA, low=0
    )
    epochs: int | None = setting(None, "Passes over the training rows." + BY_DATA, low=1)
    patience: int | None = setting(
        None, "Stop after this many epochs with no gain.  [default: half the epochs]", low=1
    )
    batch_size: int | None = setting(None, "Rows a step." + BY_DATA, low=1)
    learning_rate: float | None = setting(
        None, "The peak rate.  [default: 0.01; 0.002 with --init-from]", low=0
    )
    warmup_steps: int | None = setting(None, "Steps of linear warm-up.  [default: 3% of all]", low=0)
    clip_norm: float = setting(1.0, "Clip the gradient to this norm; 0 for no clipping.", low=0)

    weight_decay: float = setting(0.01, "AdamW's decay; embeddings have none.", low=0, flag=False)
    tail_share: float = setting(
        0.25, "Share of max_chars taken from a long text's end.", low=0, high=0.9, flag=False
    )
    word_dropout: float = setting(0.1, "Share of words hidden in training.", low=0, high=0.99, flag=False)
    distill: float | None = setting(
        None, "The n-gram model's share of the target.", low=0, high=1, flag=False
    )
    topic_vectors: bool = setting(True, "Start embeddings from the training text's topics.", flag=False)
    split_unknown: bool = setting(True, "Read an unknown word as its characters.", flag=False)
    ngram_bits: int | None = setting(None, "There are 2**bits hash buckets.", low=8, high=24, flag=False)
    ngram_lead: int | None = setting(None, "The first characters count again, apart.", low=0, flag=False)
    ngram_cost: float | None = setting(None, "The SVM's C.", low=1e-6, flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_device(self.device)
        if self.cascade and self.arch == "ngram":
            raise UsageError(
                "--cascade puts an n-gram model in front of a network: choose a network with --arch."
            )
        if self.projection and self.arch != "textrcnn":
            raise UsageError("--projection needs --arch textrcnn.")
        if self.network_share is not None and not self.cascade:
            raise UsageError("--network-share needs --cascade.")
        if self.vectors and (self.arch == "ngram" or self.init_from):
            raise UsageError("--vectors starts a new network: it cannot go with --arch ngram or --init-from.")

    @property
    def has_network(self) -> bool:
        return self.arch != "ngram"

    @property
    def has_gate(self) -> bool:
        """Whether the finished model has an n-gram stage."""
        return self.cascade or self.arch == "ngram"


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A TOML file's keys, which may be spelled like the flags."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 TOML: {error}") from error
    content = {key.replace("-", "_"): value for key, value in content.items()}
    if "text_column" in content:
        content["text_columns"] = content.pop("text_column")
    return content
