"""Fetching the default model, from an index on the loopback interface."""

import base64
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cnewscls.errors import ModelError
from cnewscls.text import pkuseg
from cnewscls.text.pkuseg import archive, cache

LOGIN = "Basic " + base64.b64encode(b"me:secret!").decode()


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        server.logins.append(self.headers["Authorization"])
        listing = f'<a href="{server.link_host}/files/{archive.NAME}">{archive.NAME}</a>'.encode()
        body = listing if self.path == "/simple/pkuseg/" else server.content
        if server.redirect_host and body is not listing:
            self.send_response(302)
            self.send_header("Location", server.redirect_host + self.path)
        else:
            self.send_response(server.status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(content):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.paths, server.logins, server.content, server.status = [], [], content, 200
        server.host, server.link_host, server.redirect_host = f"http://127.0.0.1:{server.server_port}", "", ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def genuine():
    return archive.checked_archive()


@pytest.fixture
def empty_cache(genuine, tmp_path, monkeypatch):
    """No model yet, and an index address where nothing listens."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for module in (archive, cache):
        monkeypatch.setattr(module, "cache_folder", lambda: folder)
    monkeypatch.setenv("CNEWSCLS_CACHE", str(folder))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in (archive.VARIABLE, "PIP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}/simple")
        yield folder


@pytest.fixture
def index(genuine, empty_cache, monkeypatch):
    with serving(genuine.read_bytes()) as server:
        server.url = f"http://me:secret%21@127.0.0.1:{server.server_port}/simple"
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        yield server


def kept(folder):
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


def test_two_runs_that_start_together_download_once(index, empty_cache):
    script = "from cnewscls.text.pkuseg import archive; archive.checked_archive()"
    runs = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert index.paths == ["/simple/pkuseg/", f"/files/{archive.NAME}"]
    assert (empty_cache / archive.NAME).read_bytes() == index.content


def test_an_absolute_link_to_the_index_is_fetched_with_its_password(index):
    index.link_host = index.host
    assert archive.checked_archive().read_bytes() == index.content
    assert index.logins == [LOGIN, LOGIN]


@pytest.mark.parametrize("way", ["link_host", "redirect_host"])
def test_another_server_never_gets_the_password(index, way):
    with serving(index.content) as other:
        setattr(index, way, other.host)
        assert archive.checked_archive().read_bytes() == other.content
    assert (set(index.logins), other.logins) == ({LOGIN}, [None])


def test_the_index_in_pips_configuration_is_used(index, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert archive._pip_settings()["index-url"] == index.url  # first, so that no other index can be asked
    assert archive.checked_archive().read_bytes() == index.content


@pytest.mark.parametrize(
    ("status", "cause"), [(200, "wrong SHA-256"), (404, "does not list"), (403, "HTTP 403")]
)
def test_a_bad_download_is_explained_and_not_kept(index, empty_cache, status, cause):
    index.content, index.status = b"something else", status
    with pytest.raises(ModelError, match=cause) as caught:
        pkuseg.create(None, [])
    assert "secret" not in str(caught.value)
    assert kept(empty_cache) == []


def test_without_a_network_the_error_says_how_to_supply_the_archive(empty_cache):
    with pytest.raises(ModelError) as caught:
        pkuseg.create(None, [])
    message = str(caught.value)
    assert str(empty_cache / archive.NAME) in message
    assert archive.VARIABLE in message
    assert "secret" not in message


def test_an_archive_supplied_by_hand_needs_no_network(genuine, empty_cache, monkeypatch):
    monkeypatch.setenv(archive.VARIABLE, str(genuine))
    assert archive.checked_archive() == genuine
    monkeypatch.delenv(archive.VARIABLE)
    (empty_cache / archive.NAME).write_bytes(genuine.read_bytes())
    assert archive.checked_archive() == empty_cache / archive.NAME


def test_an_archive_supplied_by_hand_is_checked_and_left_alone(empty_cache, monkeypatch):
    (empty_cache / archive.NAME).write_bytes(b"half a download")
    with pytest.raises(ModelError, match=r"SHA-256.*Delete it"):
        pkuseg.create(None, [])
    assert kept(empty_cache) == [archive.NAME]
    monkeypatch.setenv(archive.VARIABLE, str(empty_cache / "absent.tar.gz"))
    with pytest.raises(ModelError, match=rf"absent\.tar\.gz.*{archive.VARIABLE}"):
        pkuseg.create(None, [])
