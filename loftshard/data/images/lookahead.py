"""Do work in threads ahead of its use, but never more than a few pieces ahead."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_Piece = TypeVar("_Piece", bound=Hashable)
_Result = TypeVar("_Result")


class Lookahead(Generic[_Piece, _Result]):
    def __init__(self, work: Callable[[_Piece], _Result], threads: int) -> None:
        self._work, self._threads, self._ahead = work, ThreadPoolExecutor(threads), max(threads, 4)
        self.expected: list[_Piece] = []
        self._started: dict[_Piece, Future[_Result]] = {}

    def expect(self, pieces: Iterable[_Piece]) -> None:
        """These will be taken next, in this order. What was expected before, and is not among them, is dropped."""
        self.expected, started = list(pieces), self._started
        self._started = {
            piece: started.pop(piece) if piece in started else self._threads.submit(self._work, piece)
            for piece in dict.fromkeys(self.expected[: self._ahead])
        }
        for future in started.values():
            future.cancel()

    def take(self, piece: _Piece) -> _Result:
        """One that is expected. Those before it were skipped."""
        self.expect(self.expected[self.expected.index(piece) :])
        result = self._started[piece].result()
        self.expect(self.expected[1:])
        return result
