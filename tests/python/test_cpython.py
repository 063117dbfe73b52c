"""CPython's own tests of the executor interface, from the interpreter that runs this. docs/python.md lists those left out."""

import importlib
import os

import pytest
from apollo_batch import Executor
from hosts import Cluster, wait_until

# Each mixin, with its module where the tests are a package.
MIXINS = {
    "ExecutorTest": "executor",
    "WaitTests": "test_wait",
    "AsCompletedTests": "test_as_completed",
    "ExecutorShutdownTest": "test_shutdown",
}
LEFT_OUT = [
    "test_max_workers_negative",
    "test_interpreter_shutdown",
    "test_submit_after_interpreter_shutdown",
    "test_hang_gh83386",
    "test_hang_gh94440",
]

try:
    suite = importlib.import_module("test.test_concurrent_futures")
except ImportError:
    assert "APOLLO_TEST_ALL" not in os.environ, "this Python has no test suite; Debian's is libpython3.N-testsuite"
    pytest.skip("this Python has no test suite", allow_module_level=True)


def find(module, name):
    return getattr(importlib.import_module(f"{suite.__name__}.{module}") if hasattr(suite, "__path__") else suite, name)


@pytest.fixture(scope="module", autouse=True)
def five_slots(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("five"), hosts=1, cpus=5) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("APOLLO_HOME", str(cluster.homes["a"]))
        yield


class Pool(Executor):
    def __init__(self, max_workers):
        super().__init__(max_parallel=max_workers)


class EagerPool(Pool):
    """`test_cancel_futures` takes for granted that a call starts before the cancellation, which only a wait makes sure."""

    has_begun = False

    def submit(self, *args, **kwargs):
        future = super().submit(*args, **kwargs)
        if not self.has_begun:
            wait_until(lambda: future.running() or future.done())
            self.has_begun = True
        return future


for name, module in MIXINS.items():
    bases = (find(module, name), find("util", "ExecutorMixin"), importlib.import_module("unittest").TestCase)
    pool = EagerPool if name == "ExecutorShutdownTest" else Pool
    globals()[name] = type(name, bases, {"executor_type": pool, **dict.fromkeys(LEFT_OUT)})
