"""Hosts and clients that die."""

import concurrent.futures
import os
import signal
import subprocess
import sys

import apollo_batch.joblib
import joblib
import numpy as np
import pytest
from apollo_batch import Executor, JobError, current
from hosts import at_gate, gate, host, is_gone, script, wait_until
from sklearn.datasets import make_classification
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC


def test_a_grid_search_outlives_the_host_of_its_manager(three, tmp_path):
    def search(**options):
        grid = GridSearchCV(SVC(), {"C": [0.1, 0.3, 1, 3, 10, 30], "gamma": [0.01, 0.1]}, cv=3, **options)
        return grid.fit(*make_classification(400, random_state=0)).cv_results_["mean_test_score"].tolist()

    def score(model, features, labels):
        return gate(tmp_path / "go" if model.C >= 3 else tmp_path, accuracy_score(labels, model.predict(features)))

    def kill():
        at_gate(tmp_path / "go")
        three.kill(three.json("status", ex.job_id)["manager"])
        (tmp_path / "go").touch()

    with Executor() as ex, concurrent.futures.ThreadPoolExecutor() as beside:
        apollo_batch.joblib.register(ex)
        killing = beside.submit(kill)
        with joblib.parallel_config(backend="apollo"):
            assert search(n_jobs=-1, scoring=score) == search(n_jobs=1)
        killing.result()
    assert three.json("status", ex.job_id)["state"] == "succeeded"


def test_lost_values_are_made_again_from_what_they_were_made_of(three, tmp_path):
    def add(array):
        return array + 1, host()

    with Executor() as ex:
        far = ex.options(on={"name": "b|c"})
        last = far.submit(add, np.zeros(100_000))
        for _ in range(3):
            last = far.submit(lambda before: add(before[0]), last)
        lost = far.submit(lambda it: it[1], last).result()
        other = ex.options(on={"name": f"{lost}|a"}).submit(lambda it: it[0] * 2, last)
        other.exception()
        three.kill(lost)
        assert ex.submit(lambda it: it[0].sum(), last).result() == 400_000
        assert other.result().sum() == 800_000


def test_arguments_are_stored_after_the_death_of_the_host_that_took_earlier_ones(three):
    def total(*arrays):
        return sum(array.sum() for array in arrays)

    with Executor() as ex:
        # These are stored together, which leaves several connections to the client's own host.
        assert ex.submit(total, *(np.full(100_000, number) for number in range(8))).result() == 2_800_000
        three.kill("a")
        assert ex.submit(total, np.full(100_000, 9)).result() == 900_000


def test_a_running_call_outlives_its_manager_and_a_waiting_one_starts_over(three, tmp_path):
    def once():
        with open(tmp_path / "starts", "a") as file:
            file.write("x")
        return gate(tmp_path / "go", 1)

    with Executor() as ex:
        manager = three.json("status", ex.job_id)["manager"]
        others = ex.options(on={"name": "|".join(set("abc") - {manager})})
        plain = others.submit(once)
        caller = others.submit(lambda: current().submit(gate, tmp_path / "inner", 2).result())
        at_gate(tmp_path / "go"), at_gate(tmp_path / "inner")
        wait_until(lambda: three.json("status", ex.job_id)["tasks"]["running"] == 3)
        three.kill(manager)
        (tmp_path / "go").touch(), (tmp_path / "inner").touch()
        assert (plain.result(), caller.result(), (tmp_path / "starts").read_text()) == (1, 2, "x")


def test_a_machine_with_no_daemon_is_a_client_too(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("APOLLO_HOME", str(tmp_path / "client"))
    with pytest.raises(JobError, match="APOLLO_TOKEN"):
        Executor(cluster=cluster.addresses["b"])
    monkeypatch.setenv("APOLLO_TOKEN", cluster.token())
    with Executor(cluster=cluster.addresses["b"]) as ex:
        assert ex.submit(np.negative, np.ones(200_000)).result().sum() == -200_000


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_a_job_ends_with_its_client(cluster, tmp_path, death):
    text = "import apollo_batch, hosts\nwith apollo_batch.Executor() as ex:\n print(ex.job_id, flush=True)\n"
    text += " ex.submit(hosts.gate, 'go').result()"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", text], stdout=subprocess.PIPE, env=env) as client:
        job, worker = int(client.stdout.readline()), at_gate(tmp_path / "go")
        client.send_signal(death)
    wait_until(lambda: cluster.json("status", job)["state"] == "cancelled" and is_gone(worker))


def test_a_job_that_is_cancelled_breaks_its_executor(ex, cluster, tmp_path):
    future = ex.submit(gate, tmp_path / "go")
    at_gate(tmp_path / "go")
    cluster.run("cancel", ex.job_id)
    with pytest.raises(concurrent.futures.BrokenExecutor, match=f"job {ex.job_id} was cancelled"):
        future.result()
    with pytest.raises(concurrent.futures.BrokenExecutor):
        ex.submit(gate, tmp_path / "go")


def test_on_one_machine_nothing_has_to_be_started_and_a_program_waits_for_its_calls(tmp_path):
    env = os.environ | {"APOLLO_HOME": str(tmp_path / "home"), "WORD": "hello"}
    try:
        ran = script(
            "import apollo_batch, os\napollo_batch.Executor().submit(lambda: print(os.environ['WORD']))", env=env
        )
        assert (ran.returncode, ran.stdout, ran.stderr) == (0, "hello\n", "")
    finally:
        subprocess.run([apollo_batch._client.binary(), "down"], env=env, check=True)
