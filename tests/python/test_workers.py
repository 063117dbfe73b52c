"""Workers: their limits, their output, and the modules that they get."""

import concurrent.futures
import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from apollo_batch import CallError, Executor, current
from hosts import Cluster, at_gate, gate, is_gone, script, wait_until


def test_a_crash_costs_only_its_own_call(ex, tmp_path):
    def call(number):
        with open(tmp_path / "ran", "a") as file:
            print(number, file=file)
        return os.kill(os.getpid(), signal.SIGSEGV) if number % 500 == 499 else number

    futures = [ex.submit(call, number) for number in range(1500)]
    assert [number for number, future in enumerate(futures) if future.exception()] == [499, 999, 1499]
    assert "was killed by signal 11" in str(futures[499].exception())
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(1500))
    with pytest.raises(CallError, match="exited with status 0"):
        ex.submit(os._exit, 0).result()


def test_limits_and_retries(ex, tmp_path):
    def grow(size):
        kept = b"x" * size
        time.sleep(1.5)
        return len(kept)

    def flaky():
        with open(tmp_path / "tries", "a+") as file:
            file.write("x")
            assert file.tell() == 3

    late, large = ex.options(timeout=0.2).submit(time.sleep, 60), ex.options(mem="100M").submit(grow, 200 << 20)
    moved_up, retried = ex.options(mem=["100M", "400M"]).submit(grow, 200 << 20), ex.options(retries=2).submit(flaky)
    assert "timeout" in str(late.exception())
    assert "out of memory at its limit of 100M" in str(large.exception())
    assert (moved_up.result(), retried.result()) == (200 << 20, None)


def test_a_leak_costs_no_later_call(ex):
    def leak():
        vars(sys).setdefault("leaked", []).append(b"x" * (60 << 20))
        time.sleep(0.3)
        return os.getpid()

    limited = ex.options(mem="200M", on={"name": "a"})
    assert 2 <= len({limited.submit(leak).result() for _ in range(7)}) < 7


def test_cancelling(ex, tmp_path):
    whole = ex.options(cpus=2, on={"name": "a"})
    running = whole.submit(gate, tmp_path / "go")
    worker = at_gate(tmp_path / "go")
    waiting = whole.submit((tmp_path / "ran").touch)
    follower = ex.submit(str, waiting)
    assert (running.cancel(), waiting.cancel(), running.cancel(force=True)) == (False, True, True)
    assert concurrent.futures.wait([running, waiting, follower]).done
    assert follower.cancelled()
    wait_until(lambda: is_gone(worker))
    assert whole.submit((tmp_path / "ran").exists).result() is False


def test_a_map_that_is_dropped_is_cancelled(ex, cluster):
    results = ex.map(time.sleep, [0.01] * 40_000)
    next(results)
    results.close()
    ex.shutdown()
    job = cluster.json("status", ex.job_id)
    assert (job["state"], job["tasks"]["total"], job["tasks"]["cancelled"] > 30_000) == ("succeeded", 40_000, True)


def test_what_a_call_prints_is_on_the_terminal_as_it_comes_and_in_its_own_log(ex, cluster, capsys, tmp_path):
    def talk():
        print("before")
        gate(tmp_path / "go")
        subprocess.run("echo after >&2", shell=True, check=True)

    future, seen = ex.submit(talk), []
    wait_until(lambda: seen.append(capsys.readouterr().out) or "".join(seen) == "before\n")
    (tmp_path / "go").touch()
    future.result()
    assert capsys.readouterr().err == "after\n"
    list(ex.map(print, range(400)))
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(400))
    ex.shutdown()
    logs = {log["task"]: (log["stdout"], log["stderr"]) for log in cluster.json("logs", ex.job_id)}
    assert logs == {"talk[0]": ("before\n", "after\n"), **{f"print[{it}]": (f"{it}\n", "") for it in range(400)}}


def test_own_modules_reach_a_host_that_does_not_see_them(tmp_path, monkeypatch):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        assert "APOLLO_TEST_ALL" not in os.environ
        pytest.skip("this test needs user namespaces")
    work = tmp_path / "work"
    (work / "tools/deep").mkdir(parents=True)
    (work / "tools/__init__.py").write_text("def answer():\n    import lazy, tools.deep.part\n    return lazy.N + 1\n")
    (work / "tools/deep/part.py").write_text("")
    (work / "lazy.py").write_text("N = 41")
    monkeypatch.syspath_prepend(work)
    monkeypatch.chdir(work)
    monkeypatch.setenv("APOLLO_HOME", str(tmp_path / "home-a"))
    tools = importlib.import_module("tools")
    with Cluster(tmp_path, hosts=1, cpus=1) as cluster:
        cluster.add("b", ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {work} && exec "$@"', "sh"])
        with Executor(on={"name": "b"}) as ex:
            assert ex.submit(tools.answer).result() == 42
            (work / "tools/__init__.py").write_text("def answer(): return 'new'")
            assert ex.submit(importlib.reload(tools).answer).result() == "new"
            assert [ex.options(on={"name": it}).submit(os.getcwd).result() == str(work) for it in "ab"] == [True, False]
            with pytest.raises(ModuleNotFoundError, match="'absent' on host `b`. Install it there"):
                ex.submit(importlib.import_module, "absent").result()


def test_another_python_is_an_error_that_says_what_to_do(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 2)")
    other = Executor(env={"PYTHONPATH": str(tmp_path)})
    with other, pytest.raises(CallError, match=r"is Python 3\.2, and the client's is 3\.\d+\. Install that version"):
        other.submit(int).result()
    with Executor(python="/absent/python") as absent, pytest.raises(CallError, match="none of these: /absent/python"):
        absent.submit(int).result()


def test_a_host_needs_neither_this_package_nor_cloudpickle(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with Executor(python=tmp_path / "bare/bin/python") as ex:
        assert ex.submit(lambda: sys.prefix).result() == str(tmp_path / "bare")
    shutil.rmtree(tmp_path / "bare")


def test_workers_go_with_their_job(cluster):
    with Executor() as ex:
        worker = ex.submit(os.getpid).result()
    wait_until(lambda: is_gone(worker))


def test_a_fork_of_the_client_cannot_use_its_executor(cluster):
    ran = script("""
import os, apollo_batch
with apollo_batch.Executor() as ex:
    ex.submit(str, 0).result()
    if not os.fork():
        try:
            ex.submit(str, "child")
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    print(ex.submit(str, "parent").result())
""")
    assert ran.stdout.endswith("forked process; make a new Executor there\nparent\n"), ran


def test_imports_work_in_a_fork_and_while_results_arrive(ex, tmp_path, monkeypatch):
    (tmp_path / "forked.py").write_text("N = 5")
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.3)\nimport forked\nclass Kind: pass")
    monkeypatch.syspath_prepend(tmp_path)

    def in_fork():
        if not os.fork():
            os._exit(importlib.import_module("forked").N)
        return os.waitstatus_to_exitcode(os.wait()[1])

    def parent():
        early = current().submit(lambda: importlib.import_module("slow").Kind())
        time.sleep(0.15)
        return isinstance(importlib.import_module("slow") and early.result(), importlib.import_module("slow").Kind)

    assert ex.submit(in_fork).result(30) == 5
    assert ex.submit(parent).result(30)


def test_a_worker_never_runs_another_version_of_a_function_than_the_client(ex, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, value):
        (tmp_path / f"{name}.py").write_text(f"def f(): return {value!r}")
        importlib.invalidate_caches()

    def remote(name):
        return ex.options(on={"name": "a"}).submit(lambda: importlib.import_module(name).f()).result()

    write("edited", "old")
    edited = importlib.import_module("edited")
    write("edited", "newer")
    with pytest.raises(ImportError, match="importlib.reload"):
        remote("edited")
    assert importlib.reload(edited).f() == remote("edited") == "newer"

    write("late", "old")
    assert remote("late") == "old"
    write("late", "newer")
    assert importlib.import_module("late").f() == remote("late") == "newer"


def test_calls_bring_their_packages(cluster, tmp_path):
    publish = Path(__file__).parents[1] / "software/publish.py"
    subprocess.run([sys.executable, publish, "wheel", tmp_path / "wheels", "greet", "1.5"], check=True)
    (tmp_path / "requirements.txt").write_text("--no-index\n--find-links wheels/greet\ngreet\n")
    with Executor(python="requirements.txt") as ex:
        versions = [ex.options(on={"name": name}).submit(lambda: __import__("greet").VERSION) for name in "ab"]
        assert [version.result() for version in versions] == ["1.5", "1.5"]
        assert ex.submit(importlib.util.find_spec, "pytest").result() is None
    with pytest.raises(Exception, match="No matching distribution"):
        (tmp_path / "requirements.txt").write_text("--no-index\nnothing\n")
        Executor(python="requirements.txt")
