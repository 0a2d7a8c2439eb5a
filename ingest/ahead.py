"""Working on a stream's next items on threads, while the caller uses the last result."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
