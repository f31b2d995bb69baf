"""What is counted about labelled rows. Tallies add up, over batches, files and runs."""

import time
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    rows: int = 0
    resumed_rows: int = 0  # those of `rows` that came from a journal
    labels: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # the scorer's, from which its rates follow
    seconds: Counter[str] = field(default_factory=Counter)
    devices: Counter[str] = field(default_factory=Counter)  # rows on each

    def spend(self, stage: str, since: float) -> None:
        self.seconds[stage] += time.perf_counter() - since  # type: ignore[assignment]

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.resumed_rows += other.resumed_rows
        self.labels.update(other.labels)
        self.statuses.update(other.statuses)
        self.counts.update(other.counts)
        self.seconds.update(other.seconds)
        self.devices.update(other.devices)
