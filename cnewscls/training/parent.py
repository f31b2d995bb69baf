"""The model that `--init-from` goes on from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cnewscls import bundle
from cnewscls.errors import UsageError
from cnewscls.inference.stages import load_ngram
from cnewscls.text.ngrams import NgramModel

# Settings that a new run could change only by throwing the old weights away.
FIXED = {
    *("arch", "cascade", "cell", "layers", "embedding_dim", "hidden_size", "projection"),
    *("clean", "segmenter", "split_unknown", "pkuseg_model", "user_dict", "ngram_bits", "ngram_lead"),
}


@dataclass(frozen=True)
class Parent:
    folder: Path
    manifest: bundle.Manifest

    @classmethod
    def open(cls, folder: str) -> Self:
        folder = bundle.pinned(folder)
        manifest = bundle.read_manifest(folder)
        bundle.verify(Path(folder), manifest.files | manifest.checkpoint)
        return cls(Path(folder), manifest)

    @property
    def ngram(self) -> NgramModel | None:
        return load_ngram(self.folder, self.manifest.ngram) if self.manifest.ngram else None

    def inherited(self, given: dict[str, Any]) -> dict[str, Any]:
        theirs = self.manifest.settings
        for name in FIXED & given.keys():
            if given[name] != theirs.get(name):
                raise UsageError(
                    f"--init-from keeps the model's {name}, {theirs.get(name)!r}: not {given[name]!r}."
                )
        return {
            name: theirs[name] for name in (*FIXED, "max_chars", "tail_share", "max_tokens") if name in theirs
        } | given
