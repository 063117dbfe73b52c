"""The executor, and its job."""

import atexit
import concurrent.futures
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, TypeVar

from . import _wire as wire
from ._calls import Function, Memo, Packer, name_of
from ._client import Client
from ._errors import CallError
from ._future import Future, Results
from ._link import Link
from ._modules import Finder
from ._options import Packages, merged, software_keys

T = TypeVar("T")

_ALL = [(0, 2**64 - 1)]
# A `map` sends its calls in lists of this many, or of this many bytes.
_CHUNK, _CHUNK_BYTES = 1024, 256 << 10


class _Job:
    """What an executor shares with those that its `options` has made."""

    def __init__(self, link: Link, packer: Packer, steps: dict[tuple[str, str], int]) -> None:
        self.link, self.packer, self._steps = link, packer, steps
        self.is_shut_down = False

    def check(self) -> None:
        if self.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def step(self, name: str, options: str) -> int:
        self.check()
        step = self._steps.get((name, options))
        if step is None:
            try:
                step = int(self.link.ask(wire.DEFINE, wire.text(name) + wire.text(options)).wait())
            except CallError as error:
                raise ValueError(str(error).removeprefix("error: ")) from None
            self._steps[name, options] = step
        return step

    def shut_down(self, wait: bool, keeps_values: bool = True) -> None:
        if wait:
            self.link.wait_until_idle()


class _OwnJob(_Job):
    """The job of a client."""

    unfinished: "set[_OwnJob]" = set()  # noqa: RUF012

    def __init__(self, client: Client) -> None:
        super().__init__(client, Packer(client, client.library.edition), {})
        self.client = client
        self._closing = threading.RLock()
        self.unfinished.add(self)

    def shut_down(self, wait: bool, keeps_values: bool = True) -> None:
        self.is_shut_down = True
        if self not in self.unfinished or self.link.is_inherited:
            return
        if not wait:
            threading.Thread(target=self.shut_down, args=(True,), name="apollo shutdown", daemon=True).start()
            return
        try:
            self.client.wait_until_idle()
            with self._closing:
                self._close(keeps_values)
        except KeyboardInterrupt:
            self.client.abort()
            raise
        finally:
            self.unfinished.discard(self)

    def _close(self, keeps_values: bool) -> None:
        client = self.client
        try:
            for answer in [remote.fetch() for remote in list(client.remotes) if keeps_values]:
                answer.has_come(None)
            client.ask(wire.CLOSE).has_come(None)
        except concurrent.futures.BrokenExecutor:
            pass
        client.release()


@atexit.register
def _finish_jobs() -> None:
    """A program ends only once its calls have, as with the standard executors. Ctrl-C does not wait."""
    for job in list(_OwnJob.unfinished):
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            job.client.abort()
        job.shut_down(True, keeps_values=False)


class _CallersJob(_Job):
    """The job as one of its calls sees it."""

    def leave(self, has_raised: bool) -> None:
        """A call ends only once those that it has submitted have."""
        if has_raised and self.link.is_busy():
            self.link.cancel(_ALL, is_forced=True)
        self.link.wait_until_idle()
        self.is_shut_down, Inside.job = True, None


class Inside:
    """What there is only in a worker."""

    line: Link | None = None
    job: _CallersJob | None = None
    # The step keys that the executor was made with.
    defaults = "{}"
    steps: dict[tuple[str, str], int] = {}  # noqa: RUF012


class _Owner:
    """An executor that nothing refers to any more lets its calls finish, and then ends its job."""

    def __init__(self, job: _Job) -> None:
        weakref.finalize(self, job.shut_down, False).atexit = False


class Executor(concurrent.futures.Executor):
    """Runs calls on a cluster, as one job. With no cluster, it starts a daemon for this machine alone.

    `cluster` is the address of any host, for a machine that has no daemon. `python`, `conda` and `image` are the software
    that all calls bring along, as in a job file. `python` may also be the interpreter on the hosts, which by default has
    the path of this one. `options` are the defaults for `options()`.
    """

    def __init__(
        self,
        *,
        cluster: str | None = None,
        python: Packages | None = None,
        conda: Packages | None = None,
        image: str | None = None,
        group: str | None = None,
        name: str | None = None,
        priority: int = 0,
        export_env: bool = False,
        wait_for_hosts: bool = False,
        **options: Any,
    ) -> None:
        script = os.path.basename(getattr(sys.modules.get("__main__"), "__file__", None) or "python")
        keys = {"name": name or script, "priority": priority, **({"group": group} if group else {})}
        interpreter, software = software_keys(python, conda, image)
        settings = {"job": keys, "software": software, "export_env": export_env, "wait_for_hosts": wait_for_hosts}
        defaults = merged("{}", options)
        job = _OwnJob(Client(cluster, interpreter, settings, defaults))
        self._adopt(job, _Owner(job), defaults)

    def _adopt(self, job: _Job, owner: _Owner | None, options: str) -> "Executor":
        self._job, self._owner, self._options = job, owner, options
        return self

    @property
    def job_id(self) -> int:
        """The number of the executor's job, as `apollo status` takes it."""
        return self._job.client.job_id if isinstance(self._job, _OwnJob) else int(os.environ["APOLLO_JOB"])

    @property
    def cpus(self) -> int:
        """How many CPUs the cluster had when the executor was made. Inside a call, those of its host."""
        return max(int(self._job.client.cpus if isinstance(self._job, _OwnJob) else len(os.sched_getaffinity(0))), 1)

    def options(self, **options: Any) -> "Executor":
        """An executor of the same job whose calls have these step keys, such as `cpus=4`, `mem="8G"` or `retries=2`."""
        return Executor.__new__(Executor)._adopt(self._job, self._owner, merged(self._options, options))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Futures anywhere in the arguments arrive as their values."""
        return self._submit(name_of(fn), fn, args, kwargs)

    def _submit(
        self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], memo: Memo | None = None
    ) -> Future[Any]:
        job = self._job
        step = job.step(name, self._options)
        handle, before = job.packer.function(function)
        body, needs = job.packer.arguments(before + args, kwargs, memo)
        future: Future[Any] = Future(job.link, job.link.number())
        job.link.submit(future, future.number, step, False, [handle.number, *[it.number for it in needs]], [body])
        return future

    def put(self, value: T) -> Future[T]:
        """Stores a value once, for many calls to take as an argument."""
        self._job.check()
        return Future.holding(self._job.link.put(self._job.packer.put(value)), value)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Submits all calls at once, or `buffersize` ahead of the results. Short calls are batched whatever `chunksize` is."""
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize must be >= 1." if chunksize < 1 else "buffersize must be None or > 0")
        deadline, rows = None if timeout is None else time.monotonic() + timeout, zip(*iterables, strict=False)
        if buffersize:
            futures = deque(self.submit(fn, *args) for args in itertools.islice(rows, buffersize))
            return self._in_window(fn, futures, rows, deadline)
        results = Results(self._job.link)
        try:
            self._submit_all(fn, rows, results)
        except BaseException:
            results.abandon()
            raise
        return results.in_order(deadline)

    def _submit_all(self, function: Function, rows: Iterator[tuple[Any, ...]], results: Results) -> None:
        job = self._job
        step = job.step(name_of(function), self._options)
        handle, before = job.packer.function(function)
        # A function with futures or arrays in it is pickled with each call, but its arrays are stored only once.
        memo: Memo = {}
        if before:
            job.packer.arguments(before, {}, memo)

        def send(bodies: list[bytes], needs: Iterable[int] = ()) -> None:
            first = results.first + len(results.outcomes)
            results.outcomes += [None] * len(bodies)
            job.link.submit(results, first, step, True, [handle.number, *needs], bodies)

        bodies: list[bytes] = []
        size = 0
        for args in rows:
            body, needs = job.packer.arguments(before + args, {}, dict(memo) if memo else None)
            if bodies and (needs or len(bodies) == _CHUNK or size > _CHUNK_BYTES):
                send(bodies)
                bodies, size = [], 0
            if needs:
                send([body], [need.number for need in needs])
            else:
                bodies.append(body)
                size += len(body)
        if bodies:
            send(bodies)

    def _in_window(
        self, function: Function, futures: deque[Future[T]], rows: Iterator[tuple[Any, ...]], deadline: float | None
    ) -> Iterator[T]:
        try:
            while futures:
                futures.extend(self.submit(function, *args) for args in itertools.islice(rows, 1))
                yield futures[0].result(deadline and deadline - time.monotonic())
                futures.popleft()
        finally:
            for future in futures:
                self._job.link.cancel_later((future.number, future.number + 1))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the job once its calls have ended. The large values of the futures that are left are fetched first."""
        if cancel_futures:
            self._job.link.cancel(_ALL, is_forced=False)
        self._job.shut_down(wait)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and isinstance(self._job, _OwnJob):
            self._job.client.abort()
        self.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_call, (self._options,)

    def __call__(self, graph: Any, keys: Any, **ignored: Any) -> Any:
        """Computes a Dask graph. This is what makes `compute(scheduler=executor)` keep values on the hosts."""
        from ._dask import compute

        return compute(self._submit, graph, keys)


def _in_call(options: str) -> Executor:
    if Inside.line is None:
        raise RuntimeError("apollo_batch.current() works only inside a call; elsewhere, make an Executor")
    Inside.job = Inside.job or _CallersJob(Inside.line, Packer(Inside.line, lambda: Finder.edition), Inside.steps)
    return Executor.__new__(Executor)._adopt(Inside.job, None, options)


def current() -> Executor:
    """Inside a call, the executor of its job. The call lends out its CPUs while any that it submits has yet to end."""
    return _in_call(Inside.defaults)
