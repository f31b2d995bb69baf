import csv
from dataclasses import dataclass
from pathlib import Path

import pytest

import cnewscls
from cnewscls.annotating import client
from tests.annotating.server import Server, serving


def write_table(path, rows, encoding="utf-8"):
    with open(path, "w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@dataclass
class Desk:
    """The sample as a crawl, its classes, and a server that knows each text's label."""

    folder: Path
    server: Server
    gold: dict

    @property
    def sheet(self):
        return self.folder / "answers.csv"

    def settings(self, **more):
        usual = {
            "classes": self.folder / "classes.csv",
            "llm": "tiny",
            "llm_url": self.server.url,
            "rows": 60,
        }
        return usual | more

    def annotate(self, sheet=None, **more):
        return cnewscls.annotate(self.folder / "crawl.csv", sheet or self.sheet, **self.settings(**more))

    def arguments(self, **more):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.settings(**more).items()]
        return ["annotate", str(self.folder / "crawl.csv"), str(self.sheet), *flags]

    def rows(self):
        with self.sheet.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def desk(sample_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    monkeypatch.delenv("CNEWSCLS_LLM_KEY", raising=False)
    gold = {text: label for label, text in sample_rows}
    write_table(tmp_path / "crawl.csv", [["text"], *([text] for text in gold)])
    classes = [[label, f"有关{label}的新闻"] for label in dict.fromkeys(gold.values())]
    write_table(tmp_path / "classes.csv", [["label", "description"], *classes])
    with serving(gold.get) as server:
        yield Desk(tmp_path, server, gold)
