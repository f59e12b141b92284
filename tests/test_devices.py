import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import python

from reluode import datasets, sweep
from reluode.learn import schedule


def run(*words):
    printed = python("tests/sharded_run.py", *words, timeout=300)
    return json.loads(next(line for line in printed.splitlines() if line.startswith('{"devices"')))


@pytest.fixture(scope="module")
def alone():
    return run("one")["values"]


def test_four_devices(alone):
    result = run("four")
    assert result["devices"] == 4
    assert_allclose(result["values"], alone, rtol=1e-8, atol=1e-12)


def test_two_processes_on_loopback(alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda process: run("hosts", address, process), range(2)):
            assert result["devices"] == 4
            assert_allclose(result["values"], alone, rtol=1e-8, atol=1e-12)


def test_a_sweep_too_large_for_memory_runs_in_batches(monkeypatch):
    def losses():
        return sweep(
            *datasets.cloud(), grid={"key": range(5)}, layers=2, width=4, steps=30
        ).table.loss

    whole = losses()
    monkeypatch.setattr(schedule, "CPU_BATCH_BYTES", 1)
    monkeypatch.setattr(schedule, "DEVICE_BATCH_BYTES", 1)
    assert_allclose(losses(), whole, rtol=1e-9)
    assert len(np.unique(whole)) == 5
