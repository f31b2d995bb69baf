"""Label segmented text with a cnewscls network, using onnxruntime and numpy alone.

    python consumer.py MODEL_DIR < words.txt

Each line of words, separated by spaces, gives `label<TAB>confidence`. A blank line gives a blank line.
"""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported

import numpy as np
import onnxruntime

UNKNOWN = 1
DROP, GAP, KEEP = 0, 1, 0xFFFF  # the special entries of the folding table


class Model:
    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format"] > 3:
            raise ValueError(f"{folder} is in format {manifest['format']}, and this consumer reads up to 3.")
        if [stage["kind"] for stage in manifest["stages"]] != ["network"]:
            raise ValueError(
                f"{folder} has an n-gram stage or an encoder, which reads raw text. Use `cnewscls classify`."
            )
        if "multi_label" in manifest:
            raise ValueError(f"{folder} gives several labels a row. Use `cnewscls classify`.")
        if "fp32" not in manifest["exports"]:
            raise ValueError(f"{folder} is not exported. Run `cnewscls export-onnx`.")
        serving = folder / "serving"
        self.labels, self.stage = manifest["labels"], manifest["stages"][0]
        self.max_chars = manifest["max_chars"]
        words = (serving / "vocabulary.txt").read_bytes().decode().split("\n")[:-1]
        self.vocabulary = {word: number for number, word in enumerate(words)}
        table, special = np.load(serving / "folding.npy").tolist(), {DROP: None, GAP: " "}
        self.folding = {code: special.get(new, new) for code, new in enumerate(table) if new != KEEP}
        graph = (serving / "network.fp32.onnx").read_bytes()
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])

    def label(self, words: Iterable[str]) -> tuple[str, float] | None:
        words = self.cut(" ".join(words).translate(self.folding).split(), self.max_chars, 0)
        if not words:
            return None
        ids = self.ids(self.cut(words, self.stage["head_chars"], self.stage["tail_chars"]))
        feed = {"ids": np.array([ids], np.int32), "lengths": np.array([len(ids)], np.int32)}
        logits = self.session.run(None, feed)[0][0] / self.stage["temperature"]
        odds = np.exp(logits - logits.max())
        return self.labels[odds.argmax()], float(odds.max() / odds.sum())

    def ids(self, words: list[str]) -> list[int]:
        ids = []
        for word in words:
            split = self.stage["segmenter"] == "char" or (
                self.stage["split_unknown"] and word not in self.vocabulary
            )
            ids += [self.vocabulary.get(token, UNKNOWN) for token in (word if split else [word])]
        return ids[: self.stage["max_tokens"]]

    def cut(self, words: list[str], head: int, tail: int) -> list[str]:
        """A long text's two ends. Only the whitespace segmenter's text had a space between its words."""
        text, spaces_count = " ".join(words), self.stage["segmenter"] == "whitespace"
        places = [at for at, character in enumerate(text) if spaces_count or character != " "]
        if len(places) <= head + tail:
            return words
        return text[: places[head]].split() + (text[places[-tail] :].split() if tail else [])


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        model = Model(Path(sys.argv[1]))
        for line in sys.stdin.buffer:
            answer = model.label(line.decode("utf-8-sig").split())
            sys.stdout.buffer.write(f"{answer[0]}\t{answer[1]:.6f}\n".encode() if answer else b"\n")
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
