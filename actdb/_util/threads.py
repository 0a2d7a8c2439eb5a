"""Working on a stream's next items on threads, while the caller uses the last result."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def one_ahead(items: Iterator[Item]) -> Generator[Item]:
    """Each item is made on another thread while the caller has the one before. None of them may be None."""
    with ThreadPoolExecutor(1, "actdb-ahead") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], n_threads: int) -> Generator[Result]:
    """The results of `map(work, items)`, and its first error, in the same order. With no threads it is just that."""
    if not n_threads:
        yield from map(work, items)
        return
    remaining, pool = iter(items), ThreadPoolExecutor(n_threads, "actdb-ahead")
    started: deque[Future[Result]] = deque()
    try:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception as error:
                # It waits its turn, since an earlier item may be at fault too.
                started.append(Future())
                started[-1].set_exception(error)
                break
            started.append(pool.submit(work, item))
            if len(started) > n_threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
