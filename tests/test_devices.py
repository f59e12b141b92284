import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose
from oracles import python

# Each of four devices sees 26 of the 101 points, or holds 2 of the 6 members.
SHARED_OUT = {"points": [26], "train": 4, "gradient": 4, "members": [2], "sweep": 4}


def run(*words):
    printed = python("tests/sharded_run.py", *words, timeout=300)
    return json.loads(next(line for line in printed.splitlines() if line.startswith('{"devices"')))


@pytest.fixture(scope="module")
def alone():
    return run("one")["values"]


@pytest.mark.slow
def test_four_devices(alone):
    result = run("four")
    assert result["devices"] == 4
    assert_allclose(result["values"], alone, rtol=1e-8, atol=1e-12)
    assert result["work"] == SHARED_OUT


@pytest.mark.slow
def test_one_device_a_mesh_and_sharded_points(alone):
    result = run("placed")
    for name, places in {"second": [1], "sharded": [0, 1, 2, 3], "set_mesh": [0, 1, 2, 3]}.items():
        assert_allclose(result[name]["values"], alone[:2], rtol=1e-8, atol=1e-12)
        assert result[name]["train"] == result[name]["gradient"] == places


@pytest.mark.slow
def test_two_processes_on_loopback(alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda process: run("hosts", address, process), range(2)):
            assert result["devices"] == 4
            assert_allclose(result["values"], alone, rtol=1e-8, atol=1e-12)
            assert result["work"] == SHARED_OUT
