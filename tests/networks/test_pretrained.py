"""Finding an encoder in a folder, in the cache or on a hub, and refusing one that is broken."""

import functools
import hashlib
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from cnewscls.errors import ModelError
from cnewscls.networks.pretrained import Pretrained, empty_encoder

NAME, COMMIT = "someone/encoder", "c0ffee00" * 5


@pytest.fixture
def folder(tiny_encoder, tmp_path):
    return Path(shutil.copytree(tiny_encoder, tmp_path / "encoder"))


@pytest.fixture
def asked(folder, tmp_path, monkeypatch):
    """The paths that are asked of a hub on loopback, which publishes `folder` as NAME."""
    paths = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            if "/resolve/" in self.path:
                body = (folder / self.path.rpartition("/")[2]).read_bytes()
            elif "/tree/" in self.path:
                files = [(path.name, path.stat().st_size) for path in folder.iterdir()]
                entries = [{"type": "file", "path": name, "size": size, "oid": name} for name, size in files]
                body = json.dumps(entries).encode()
            else:
                names = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": names}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        where = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
        download = functools.partial(huggingface_hub.snapshot_download, **where)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield paths
        server.shutdown()


def add_pickled_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")


def embeddings_of(name):
    return Pretrained.find(str(name)).load().embeddings.word_embeddings.weight


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def test_a_download_takes_one_set_of_weights_and_is_then_used_without_the_hub(folder, asked):
    add_pickled_weights(folder)
    found = Pretrained.find(NAME)
    assert (found.name, found.revision) == (NAME, COMMIT)
    assert any("model.safetensors" in path for path in asked) and not any(".bin" in path for path in asked)
    asked.clear()
    assert Pretrained.find(NAME).revision == COMMIT and not asked


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
def test_an_incomplete_copy_in_the_cache_is_completed(asked, lost):
    path = Pretrained.find(NAME).folder / lost
    path.unlink()
    Pretrained.find(NAME)
    assert path.exists()


def test_pickled_weights_load_from_a_folder_a_hub_and_the_cache(folder, tiny_encoder, asked):
    add_pickled_weights(folder)
    (folder / "model.safetensors").unlink()
    expected = embeddings_of(tiny_encoder)
    assert torch.equal(embeddings_of(folder), expected) and torch.equal(embeddings_of(NAME), expected)
    asked.clear()
    assert torch.equal(embeddings_of(NAME), expected) and not asked


def test_pickled_weights_run_no_code(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="would run code"):
        embeddings_of(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("size", [0, 1000])
def test_weights_that_were_cut_short_are_refused(folder, name, size):
    add_pickled_weights(folder)
    start = (folder / name).read_bytes()[:size]
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(start)
    with pytest.raises(ModelError, match="cannot be loaded"):
        embeddings_of(folder)


def test_no_kernel_comes_from_the_hub_even_if_the_configuration_names_one(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    config = change_config(folder, attn_implementation="someone/kernel")
    found = Pretrained.find(str(folder))
    for model in (found.load(), found.load_masked()[1], empty_encoder(config)):
        assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")


@pytest.mark.parametrize("words", [0, 100, 5000])
def test_a_vocabulary_that_is_missing_cut_short_or_another_encoders_is_refused(folder, words):
    (folder / "tokenizer.json").unlink()
    if words:
        (folder / "vocab.txt").write_text("\n".join(chr(0x4E00 + at) for at in range(words)), "utf-8")
    with pytest.raises(ModelError, match="but its tokenizer knows"):
        Pretrained.find(str(folder))


@pytest.mark.parametrize("load", [Pretrained.load, Pretrained.load_masked])
@pytest.mark.parametrize("damage", ["a layer is missing", "all have other names"])
def test_weights_that_are_not_found_are_refused(folder, load, damage):
    if damage == "a layer is missing":
        change_config(folder, num_hidden_layers=3)
    else:
        weights = load_file(folder / "model.safetensors")
        save_file({f"mine.{key}": value for key, value in weights.items()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks \d+ of the weights"):
        load(Pretrained.find(str(folder)))
