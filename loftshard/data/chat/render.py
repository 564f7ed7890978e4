"""Run a chat template: with a fixed date, within a time limit, and with its failures explained."""

import datetime
import re
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Message

# Some templates print today's date. The same file must give the same tokens when a run is resumed.
_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# In CPU time, which a busy machine does not stretch. Some templates scan the whole chat for each message.
_SECONDS, _SECONDS_PER_PAIR_OF_MESSAGES = 3.0, 2e-5


class TemplateRefusalError(UserError):
    """The template raised an error over this chat. It may take another."""


class Renderer:
    def __init__(self, tokenizer: Any, template: str, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], template)
        self._arguments = arguments

    def __call__(
        self, chats: Sequence[Sequence[Message]], tools: Sequence[Any], where: str, prompt: bool = False
    ) -> list[str]:
        """Each chat's text. With `prompt`, as a server feeds it to the model: ending in the generation prompt."""
        seconds = _SECONDS + _SECONDS_PER_PAIR_OF_MESSAGES * len(chats[0]) ** 2
        try:
            with _time_limit(seconds):
                return self._tokenizer.apply_chat_template(
                    [list(chat) for chat in chats],
                    tools=list(tools) or None,
                    chat_template=self._template,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self._arguments,
                )
        except (_OutOfTime, RecursionError):
            raise UserError(
                f"{where}: the chat template does not finish, and seems to loop without end. "
                "Mend it, or use another --chat-template."
            ) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusalError(
                f"{where}: the chat template fails: {str(error).rstrip('.!') or type(error).__name__}. "
                "Mend the chat, or use another --chat-template."
            ) from None


class _OutOfTime(BaseException):
    """Not an `Exception`, which Jinja swallows while it folds constants."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Python delivers signals to the main thread only, so other threads have no limit."""

    def expire(*_: Any) -> None:
        raise _OutOfTime

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
