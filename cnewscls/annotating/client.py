"""Asking a server with OpenAI's chat API about one text, and telling a row's failure from the run's."""

import os
import random
import re
import threading
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cnewscls.annotating.question import Question
from cnewscls.errors import LlmError, UsageError
from cnewscls.settings.annotating import KEY_VARIABLE, AnnotateOptions

TRIES, FIRST_WAIT, LONGEST_WAIT = 6, 1.0, 60.0  # each wait is twice the last, unless the server names one
CONNECT_SECONDS, REPLY_SECONDS = 10, 180
CONTEXTS = (2048, 4096, 8192)  # Ollama cuts a prompt to its context, and answers all the same

# What may become of a row, other than an answer. All but the last count towards --rows.
REFUSED, NO_LABEL, REJECTED, CUT, UNANSWERED = "refused", "no_label", "rejected", "cut", "unanswered"

_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
_HEADERS |= {"x-stainless-raw-response"}  # the client reads this one back
_REFUSAL = re.compile(
    r"content exists risk|data_?inspection|\b1301\b|content.(filter|policy|management)|moderation|敏感", re.I
)
_NO_MONEY = re.compile(r"insufficient.(balance|quota|credit)|arrearage|\b1113\b|余额|欠费", re.I)
_NO_MODEL = re.compile(r"model\b.{0,80}not.{0,6}(exist|found)|model_not_found|模型不存在", re.I)
_NO_SYSTEM_ROLE = re.compile(r"system (role|message)|roles must alternate", re.I)


class Reply(NamedTuple):
    labels: tuple[str, ...] = ()
    failure: str | None = None
    detail: str = ""  # what the server said, where it is no answer
    input_tokens: int = 0
    output_tokens: int = 0


class Busy(Exception):
    """A failure that may pass."""

    def __init__(self, detail: str, seconds: float | None = None) -> None:
        self.detail, self.seconds = detail, seconds


def request_body(
    options: AnnotateOptions, question: Question, text: str, system_role: bool = True
) -> dict[str, Any]:
    """Servers disagree on every other parameter, so none is sent unless the user asks."""
    return {"model": options.llm, "messages": question.messages(text, system_role), **options.request_fields}


class Llm:
    def __init__(self, options: AnnotateOptions, question: Question) -> None:
        try:
            import openai
        except ImportError as error:
            raise UsageError("annotate needs the extra `llm`. Run `pip install openai`.") from error

        self.options, self.question = options, question
        self.stopped = threading.Event()  # once it is set, nothing more is sent
        self._key, self._system_role, self._reached = os.environ.get(KEY_VARIABLE, "").strip(), True, False
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} holds characters that no key has. Copy the key again.")
        self._client = openai.OpenAI(
            base_url=options.address,
            api_key="unused",
            max_retries=0,
            timeout=openai.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS),
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not _is_local(options.address),  # or a proxy would get a local server's texts
                event_hooks={"request": [self._set_headers]},
            ),
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, text: str) -> Reply:
        """Raises LlmError where every other row would fail too."""
        wait, detail = 0.0, ""
        for tried in range(TRIES):
            if self.stopped.wait(wait):
                break
            try:
                return self._ask_once(text)
            except Busy as busy:
                usual = FIRST_WAIT * 2**tried * random.uniform(0.5, 1)
                wait, detail = min(usual if busy.seconds is None else busy.seconds, LONGEST_WAIT), busy.detail
        return Reply(failure=UNANSWERED, detail=detail)

    def _set_headers(self, request: Any) -> None:
        """The client adds keys from OPENAI_ variables, and the address may be another vendor's."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _ask_once(self, text: str) -> Reply:
        import openai

        system_role = self._system_role
        body = request_body(self.options, self.question, text, system_role)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=body.pop("model"), messages=body.pop("messages"), extra_body=body
            ).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = self._quoted(str(error.__cause__ or error))
            if self._reached:
                raise Busy(cause) from None
            raise LlmError(
                f"{self.options.address} cannot be reached ({cause}). "
                "Check --llm-url, and that the server runs."
            ) from None
        self._reached = True
        if response.is_success:
            return self._reply(response, len(self.question.instructions) + len(text))
        if system_role and response.status_code != 401 and _NO_SYSTEM_ROLE.search(response.text):
            self._system_role = False
            return self._ask_once(text)
        return self._failure(response)

    def _reply(self, response: Any, prompt_chars: int) -> Reply:
        try:
            found = response.json()
            choice, usage = found["choices"][0], found.get("usage") or {}
            said, refusal = (choice["message"].get(name) or "" for name in ("content", "refusal"))
            tokens = [int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")]
            labels = self.question.labels_in(said)
        except (ValueError, LookupError, TypeError, AttributeError):
            if "html" in response.headers.get("content-type", ""):
                raise LlmError(
                    f"{self.options.address} answers with a web page. "
                    "Check --llm-url, which usually ends in /v1."
                ) from None
            if _REFUSAL.search(response.text) or _NO_MONEY.search(response.text):
                return self._failure(response)
            raise Busy(f"a reply that is no chat completion: {self._quoted(response.text)}") from None
        if refusal or choice.get("finish_reason") in ("content_filter", "sensitive"):
            return Reply((), REFUSED, self._quoted(str(refusal or said)), *tokens)
        if tokens[0] in CONTEXTS and prompt_chars > tokens[0]:
            return Reply((), CUT, f"the server read only {tokens[0]} tokens", *tokens)
        if labels is None:
            return Reply((), NO_LABEL, f"the reply {self._quoted(said)!r}", *tokens)
        return Reply(labels, None, "", *tokens)

    def _failure(self, response: Any) -> Reply:
        status, said, address = response.status_code, response.text, self.options.address
        detail = f"HTTP {status}: {self._quoted(said)}"
        if status == HTTPStatus.PAYMENT_REQUIRED or _NO_MONEY.search(said):
            raise LlmError(
                f"The account's balance is empty ({detail}). Top it up, and run the command again."
            )
        if status != HTTPStatus.UNAUTHORIZED and _REFUSAL.search(said):
            return Reply(failure=REFUSED, detail=detail)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            # Servers quote a wrong key, or a part of it, so their words are left out.
            cause = "does not accept the key" if self._key else "wants a key"
            raise LlmError(f"{address} {cause} (HTTP {status}). Put its key in {KEY_VARIABLE}.")
        if _NO_MODEL.search(said):
            raise LlmError(f"{address} has no model {self.options.llm!r} ({detail}). Check --llm.")
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED) or 300 <= status < 400:
            raise LlmError(
                f"{address} has no chat API or no such model ({detail}). "
                "Check --llm, and --llm-url, which usually ends in /v1."
            )
        if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
            seconds = response.headers.get("retry-after", "")
            raise Busy(detail, float(seconds) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", seconds) else None)
        return Reply(failure=REJECTED, detail=detail)

    def _quoted(self, said: str) -> str:
        return " ".join((said.replace(self._key, "***") if self._key else said).split())[:200]


def _is_local(address: str) -> bool:
    host = urlsplit(address).hostname or ""
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"
