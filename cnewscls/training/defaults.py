"""Settings that follow the data. `docs/training.md` has the measurements behind them."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from cnewscls.settings.training import TrainSettings
from cnewscls.text.ngrams import Hashing, table_width
from cnewscls.training.corpus import Corpus

SHORT_TEXT_BYTES = 200  # about 70 characters
NETWORK_CHARS, NGRAM_CHARS = 1000, 5000
MAX_TABLE_CELLS = 1 << 25


@dataclass(frozen=True)
class Plan:
    """The settings that may be None in TrainSettings, all decided."""

    short: bool  # headlines, not articles
    hashing: Hashing
    ngram_cost: float
    ngram_chars: int
    network_chars: int
    network_share: float
    min_count: int
    batch_size: int
    epochs: int
    patience: int


def reading_limit(settings: TrainSettings) -> int:
    return settings.max_chars or (NGRAM_CHARS if settings.has_gate else NETWORK_CHARS)


def make_plan(settings: TrainSettings, train: Corpus, labels: int) -> Plan:
    short = np.median(train.sizes) < SHORT_TEXT_BYTES
    rows = len(train)
    # Enough buckets for the text's n-grams, within a table that stays small with many labels.
    bits = min(
        20,
        max(12, int(train.sizes.sum()).bit_length()),
        (MAX_TABLE_CELLS // table_width(labels)).bit_length() - 1,
    )
    by_data = {
        "ngram_bits": bits,
        "ngram_lead": 4 if short else 32,
        "ngram_cost": 0.7 if short else 3.0,
        "network_share": 0.15 if short else 0.03,
        "min_count": 3 if rows > 1000 else 2,
        "batch_size": min(256 if short else 64, max(8, 2 ** int(math.log2(max(rows // 64, 1))))),
        "epochs": min(20, max(2, round((900_000 if short else 250_000) / rows))),
    }
    chosen = by_data | {
        name: value for name, value in dataclasses.asdict(settings).items() if value is not None
    }
    return Plan(
        short=bool(short),
        hashing=Hashing(*(int(chosen[f"ngram_{name}"]) for name in Hashing._fields)),
        ngram_cost=chosen["ngram_cost"],
        ngram_chars=reading_limit(settings),
        network_chars=settings.max_chars or NETWORK_CHARS,
        network_share=chosen["network_share"],
        min_count=int(chosen["min_count"]),
        batch_size=int(chosen["batch_size"]),
        epochs=int(chosen["epochs"]),
        patience=settings.patience or max(3, int(chosen["epochs"]) // 2),
    )
