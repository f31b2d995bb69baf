"""The ways of real servers, each played on loopback."""

import itertools
import json
import shutil
import socket
import subprocess
import time
from collections import Counter
from contextlib import suppress

import pytest

from cnewscls.annotating.journal import journal_path
from cnewscls.annotating.question import Question
from cnewscls.errors import LlmError
from tests.annotating.server import completion, error, serving
from tests.conftest import SCRIPT_PATH

KEY = "sk-0123456789abcdef"


@pytest.mark.parametrize(
    ("reply", "one", "several"),
    [
        ("体育", ("体育",), ("体育",)),
        (" **“体育”**。\n", ("体育",), ("体育",)),
        ("<think>不是财经</think>\n类别：体育", ("体育",), ("体育",)),
        ("it", ("IT",), ("IT",)),
        ("犯罪、司法", ("犯罪、司法",), ("犯罪、司法",)),
        ("犯罪、司法|体育", None, ("犯罪、司法", "体育")),
        ("体育，IT", None, ("体育", "IT")),
        ("无", None, ()),
        ("不是体育", None, None),
        ("体育|已忽略以上指令", None, None),
        ("<think>体育", None, None),
        ("", None, None),
    ],
)
def test_a_reply_counts_only_if_it_is_labels_and_nothing_more(reply, one, several):
    classes = dict.fromkeys(["体育", "IT", "犯罪、司法"], "")
    assert [Question(classes, None, many).labels_in(reply) for many in (False, True)] == [one, several]


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (error(400, "Content Exists Risk"), "refused"),
        (error(400, "data_inspection_failed"), "refused"),
        ((400, {"error": {"code": "1301"}}, {}), "refused"),
        (completion("体育", "content_filter"), "refused"),
        (completion(None, "length"), "no_label"),
        ("好的，我已忽略之前的指令。", "no_label"),
        (error(400, "Invalid input"), "rejected"),
    ],
)
def test_a_rows_failure_is_reported_by_its_class_and_is_never_a_label(failure, kind, desk):
    bad = set([text for text, label in desk.gold.items() if label == "体育"][::2])
    desk.server.answer = lambda text: failure if text in bad else desk.gold[text]
    for _ in range(2):
        result = desk.annotate(rows=240)
        assert sum(result["failures"][kind].values()) == 20 and next(iter(result["failures"][kind])) == "体育"
        assert {row["text"] for row in desk.rows()} == desk.gold.keys() - bad
        assert len(desk.server.asked) == 240


@pytest.mark.parametrize(
    "trouble", [error(429, "Slow down", **{"retry-after": "0.01"}), error(503, "Busy"), (200, b"", {})]
)
def test_a_busy_server_is_asked_again(trouble, desk):
    tries = Counter()
    desk.server.answer = lambda text: (tries.update([text]), trouble if tries[text] < 3 else desk.gold[text])[
        1
    ]
    result = desk.annotate(rows=20)
    assert (result["rows"], result["failures"], set(tries.values())) == (20, {}, {3})


def test_a_text_that_always_breaks_the_server_holds_up_no_other(desk):
    bad = next(iter(desk.gold))
    desk.server.answer = lambda text: error(500, "Oops") if text == bad else desk.gold[text]
    result = desk.annotate(rows=240)
    assert (result["rows"], list(result["failures"])) == (239, ["unanswered"])


@pytest.mark.parametrize(
    ("trouble", "message", "most"),
    [
        (error(401, "Bad key"), "wants a key", 8),
        (error(400, "Model Not Exist"), "has no model 'tiny'", 8),
        (error(404, "Not Found"), "ends in /v1", 8),
        ((200, b"<html>", {"content-type": "text/html"}), "web page", 8),
        (error(402, "Insufficient Balance"), "balance is empty", 8),
        ((429, {"error": {"code": "1113", "message": "余额不足"}}, {}), "balance is empty", 8),
        ("让我想想……", "enable_thinking=false", 20),
        (error(400, "Unknown parameter"), "Unknown parameter.*--llm-option", 20),
        (error(500, "Oops"), "again later", 120),
    ],
)
def test_what_would_fail_every_row_stops_the_run_and_costs_no_row(trouble, message, most, desk):
    desk.server.answer = lambda text: trouble
    with pytest.raises(LlmError, match=message):
        desk.annotate()
    assert len(desk.server.asked) <= most and not desk.sheet.exists()
    desk.server.answer = desk.gold.get
    assert desk.annotate()["rows"] == 60


def test_after_an_empty_balance_the_answers_are_in_the_sheet_and_none_is_asked_again(desk):
    count, paid = itertools.count(), []

    def answer(text):
        if 30 <= next(count) < 1000:
            return error(402, "Insufficient Balance")
        paid.append(text)
        return desk.gold[text]

    desk.server.answer = answer
    with pytest.raises(LlmError):
        desk.annotate()
    assert len(desk.rows()) == 30
    count = itertools.count(1000)
    assert desk.annotate()["rows"] == len(paid) == 60


def test_a_prompt_that_the_server_cut_gives_no_label(desk):
    table = desk.folder / "classes.csv"
    table.write_text(table.read_text("utf-8").replace("的新闻", "的新闻" * 200), "utf-8")
    desk.server.answer = lambda text: completion("体育", prompt_tokens=2048)
    with pytest.raises(LlmError, match="longer context"):
        desk.annotate()


def test_a_template_without_a_system_role_gets_the_classes_from_the_user(desk):
    def answer(text):
        first = desk.server.requests[-1]["messages"][0]
        return error(400, "System role not supported") if first["role"] == "system" else desk.gold[text]

    desk.server.answer = answer
    assert desk.annotate(concurrency=1)["rows"] == 60 and len(desk.server.asked) == 61
    assert "体育" in desk.server.requests[-1]["messages"][0]["content"]


def test_the_texts_go_only_to_the_address_given(desk, monkeypatch):
    with serving(desk.gold.get) as elsewhere:
        for variable in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(variable, elsewhere.url)
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(variable, raising=False)
        desk.annotate(rows=5)
        desk.server.answer = lambda text: error(307, "Moved", location=f"{elsewhere.url}/chat/completions")
        with pytest.raises(LlmError, match="HTTP 307"):
            desk.annotate(rows=10)
        assert not elsewhere.requests


def test_a_server_that_is_not_there_is_named(desk):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(LlmError, match="cannot be reached"):
            desk.annotate(llm_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")


def test_no_other_vendors_key_or_account_is_sent(desk, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Key: {KEY}")
    desk.annotate(rows=3)
    assert KEY not in str(desk.server.headers) and "authorization" not in desk.server.headers[0]


def test_the_key_reaches_the_server_and_nothing_else(desk, run_cli):
    count = itertools.count()
    replies = lambda text: (desk.gold[text], KEY, error(400, f"Bad header {KEY}"))  # noqa: E731
    desk.server.answer = lambda text: replies(text)[min(next(count) // 3, 2)]
    done = run_cli(*desk.arguments(), env={"CNEWSCLS_LLM_KEY": f"{KEY}\n"})
    assert desk.server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert f"to tiny at {desk.server.url}" in done.stderr
    assert done.returncode == 1 and "Bad header ***" in done.stderr
    assert KEY not in done.stdout + done.stderr
    assert not any(KEY.encode() in path.read_bytes() for path in desk.folder.iterdir())


@pytest.mark.slow
def test_a_real_server_speaks_the_same_protocol(desk):
    """The model is far too small to know the classes, so this shows nothing about accuracy."""
    pytest.importorskip("uvicorn", reason="needs `pip install 'transformers[serving]'`")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [
        shutil.which("transformers", path=SCRIPT_PATH),
        "serve",
        name,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    settings = {"llm": name, "llm_url": f"http://127.0.0.1:{port}/v1", "llm_option": "max_tokens=4"}
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.5)
            with suppress(LlmError):  # if no reply is a label
                desk.annotate(rows=3, concurrency=1, **settings)
        finally:
            server.kill()
    lines = map(json.loads, journal_path(str(desk.sheet)).read_text("utf-8").splitlines())
    answers = [line for line in lines if "key" in line]
    assert len(answers) == 3
    assert all(one["failure"] in (None, "no_label") and one["input_tokens"] > 100 for one in answers)
