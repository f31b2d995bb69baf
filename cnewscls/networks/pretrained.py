"""Finding and loading a Hugging Face encoder. Only safetensors are read, and no remote code runs."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from cnewscls import bundle
from cnewscls.errors import ModelError, UsageError, first_line

_FILES = ["config.json", "model*.safetensors*", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path
    revision: str  # the hub's commit, or a hash of a local folder's files
    config: Any
    tokenizer: Any  # a `tokenizers.Tokenizer`, which is all that serving needs
    mask_id: int | None

    @classmethod
    def find(cls, name: str) -> Self:
        """`name` is a folder, or a model on the hub that `HF_ENDPOINT` names."""
        require_extra()
        from transformers import AutoConfig, AutoTokenizer

        local = Path(name).is_dir()
        folder = Path(name) if local else _download(name)
        if not any(folder.glob("model*.safetensors")):
            raise ModelError(
                f"The encoder {name} has no model.safetensors, and other weight files can run code. "
                "Choose another encoder, or convert this one with transformers' save_pretrained."
            )
        with _loading(name):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder or tokenizer.cls_token_id is None:
            raise ModelError(f"{name} is not an encoder like BERT. Choose another with --encoder.")
        files = (path for pattern in _FILES for path in folder.glob(pattern))
        revision = bundle.digest(bundle.hash_files(folder, files)) if local else folder.name
        return cls(name, folder, revision, config, _plain_tokenizer(tokenizer), tokenizer.mask_token_id)

    @property
    def max_tokens(self) -> int:
        return self.config.max_position_embeddings - 2  # RoBERTa's positions start at 2

    def load_masked(self) -> tuple[Any, Any]:
        """The encoder, and the model around it that predicts masked words, or None if it has none."""
        from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM

        if type(self.config) not in MODEL_FOR_MASKED_LM_MAPPING or self.mask_id is None:
            return self.load(), None
        model, missing = self._load(AutoModelForMaskedLM)
        return model.base_model, None if missing else model

    def load(self) -> Any:
        from transformers import AutoModel

        return self._load(AutoModel)[0]

    def _load(self, kind: Any) -> tuple[Any, set[str]]:
        with _loading(self.name), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                self.folder,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=torch.float32,
                output_loading_info=True,
            )
        return model.eval(), set(report["missing_keys"])


def empty_encoder(config: dict[str, Any]) -> Any:
    """An encoder of this shape, for a checkpoint to fill."""
    require_extra()
    from transformers import AutoConfig, AutoModel

    return AutoModel.from_config(AutoConfig.for_model(**config), trust_remote_code=False, dtype=torch.float32)


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "tokenizers"))):
        raise UsageError("A pretrained encoder needs the extra `encoder`. Run `pip install transformers`.")


def _download(name: str) -> Path:
    from huggingface_hub import constants, snapshot_download

    try:
        with nullcontext() if sys.stderr.isatty() else _quiet():
            return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise ModelError(
            f"The encoder {name} is no folder here, and could not be fetched from {constants.ENDPOINT} "
            f"({first_line(error)[:200]}). Check its name, set HF_ENDPOINT to a mirror, or pass a folder."
        ) from error


def _plain_tokenizer(wrapped: Any) -> Any:
    from tokenizers import Tokenizer, normalizers

    tokenizer = Tokenizer.from_str(wrapped.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # bert-base-chinese has no capitals in its vocabulary, and yet its tokenizer does not fold them.
    if tokenizer.token_to_id("A") is None and tokenizer.token_to_id("a") is not None:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    tokenizer.encode_special_tokens = True  # "[MASK]" in a user's text is text
    return tokenizer


@contextmanager
def _loading(name: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        with _quiet():
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"The encoder {name} cannot be loaded: {first_line(error)}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers reports unused weights at length, and draws bars."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
