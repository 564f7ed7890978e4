"""Run a chat template: with a fixed date, within limits of time, memory and output, and with its failures explained.

A template is a program that comes with a model, so every rendering goes through `Renderer`.
"""

import datetime
import re
import resource
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Message

# Some templates print today's date. The same file must give the same tokens when a run is resumed.
_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# In CPU time, which a busy machine does not stretch. Some templates scan the whole chat for each message.
_SECONDS, _SECONDS_PER_PAIR_OF_MESSAGES = 3.0, 2e-5
_MEMORY_BYTES = 1 << 29
# What a template may print: so many characters of its own, and a chat's text so many times, for escapes and indents.
_OWN_CHARACTERS, _GROWTH = 250_000, 8
_MEMORY_IN_USE = Path("/proc/self/statm")
_HAS_PROC = _MEMORY_IN_USE.exists()
_MEND = "Mend it, or use another --chat-template."


class TemplateRefusalError(UserError):
    """The template raised an error over this chat. It may take another."""


class Renderer:
    def __init__(self, tokenizer: Any, template: str, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], template)
        self._arguments = arguments

    def __call__(
        self, chats: Sequence[Sequence[Message]], tools: Sequence[Any] = (), prompt: bool = False
    ) -> list[str]:
        """Each chat's text. With `prompt`, as a server feeds it to the model: ending in the generation prompt."""
        try:
            with _time_limit(_SECONDS + _SECONDS_PER_PAIR_OF_MESSAGES * len(chats[0]) ** 2), _memory_limit():
                texts = self._tokenizer.apply_chat_template(
                    [list(chat) for chat in chats],
                    tools=list(tools) or None,
                    chat_template=self._template,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self._arguments,
                )
        except (_OutOfTime, RecursionError):
            raise UserError(
                f"the chat template does not finish, and seems to loop without end. {_MEND}"
            ) from None
        except MemoryError:
            raise UserError(
                f"the chat template needs over {_MEMORY_BYTES >> 20} MiB of memory. {_MEND}"
            ) from None
        except Exception as error:  # A template can raise anything.
            cause = str(error)[:500].rstrip(".!") or type(error).__name__
            raise TemplateRefusalError(
                f"the chat template fails: {cause}. Mend the chat, or use another --chat-template."
            ) from None
        for chat, text in zip(chats, texts, strict=True):
            surplus = len(text) - _OWN_CHARACTERS
            if surplus > 0 and surplus > _GROWTH * len(repr((chat, tools, self._arguments))):
                raise UserError(
                    f"the chat template prints {len(text):,} characters, which is over the limit of "
                    f"{_OWN_CHARACTERS:,} and {_GROWTH} times the chat's own. {_MEND}"
                )
        return texts


class _OutOfTime(BaseException):
    """Not an `Exception`, which Jinja swallows while it folds constants."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Python delivers signals to the main thread only, so other threads have no limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = time.thread_time() + seconds

    def check(*_: Any) -> None:
        if time.thread_time() > deadline:  # The timer also counts the threads that load the shards.
            raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def _memory_limit() -> Iterator[None]:
    """The limit binds the whole process, so there is none while another thread works, or without Linux's /proc."""
    if sum(not thread.daemon for thread in threading.enumerate()) > 1 or not _HAS_PROC:
        yield
        return
    with _MEMORY_IN_USE.open("rb", buffering=0) as file:
        limit = int(file.read(256).split()[5]) * resource.getpagesize() + _MEMORY_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
