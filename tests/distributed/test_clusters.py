"""How ranks on several machines find each other and their GPUs. The machines and Ray are mocks."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
from torch.distributed import HashStore

from etude.api.launch import on_ray
from etude.distributed import rendezvous
from etude.runs.stopping import StopRequest


def test_the_ranks_of_each_attempt_agree_on_a_prefix_that_no_other_has():
    store, prefixes = HashStore(), []
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as threads:
            (prefix,) = set(threads.map(lambda rank: rendezvous.agree_on_prefix(store, rank, 3), order))
        prefixes.append(prefix)
    assert len(set(prefixes)) == 3


@pytest.mark.parametrize(
    ("host", "named", "addresses", "chosen"),
    [
        ("127.0.1.1", None, ["192.0.2.1", "192.0.2.2"], "eth1"),
        ("127.0.1.1", None, ["127.0.0.1", "192.0.2.2"], "eth1"),  # the master reaches its own name on loopback
        ("127.0.1.1", None, ["127.0.0.1", "127.0.0.1"], None),
        ("127.0.1.1", "ib0", ["192.0.2.1", "192.0.2.2"], "ib0"),
        ("198.51.100.1", None, ["192.0.2.1", "192.0.2.2"], None),
    ],
)
def test_gloo_listens_where_other_machines_reach_it(host, named, addresses, chosen, monkeypatch):
    held = {"lo": "127.0.0.1", "eth0": "198.51.100.1", "eth1": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in held.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    monkeypatch.setattr(rendezvous, "_own_address_towards", {"192.0.2.2": "192.0.2.1"}.get)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if named:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", named)
    with rendezvous.gloo_listening_at(addresses, 0):
        assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen
    assert os.environ.get("GLOO_SOCKET_IFNAME") == named


@pytest.mark.parametrize(
    ("device", "may_start", "started", "gpus"),
    [
        ("auto", {"GPU": 8}, {}, 1),
        ("auto", None, {"GPU": 8}, 1),
        ("auto", {"GPU": 0}, {}, 0),
        ("cpu", {"GPU": 8}, {}, 0),
    ],
)
def test_each_worker_gets_a_gpu_from_a_cluster_that_has_none_running_yet(device, may_start, started, gpus, runs):
    ray = mock.MagicMock()
    ray.cluster_resources = lambda: {"CPU": 2} | (started if ray.util.placement_group.called else {})
    ray._private.state.state.get_max_resources_from_cluster_config.return_value = may_start
    config = runs.config({"model.device": device, "run.processes": 2, "run.ray.address": "auto"})
    with on_ray._workers(ray, config, StopRequest(runs.folder / "STOP")):
        assert ray.util.placement_group.call_args.args == ([{"CPU": 1, "GPU": gpus}] * 2,)
        ray.remote.assert_called_once_with(num_cpus=1, num_gpus=gpus)
    assert ray.util.remove_placement_group.call_count == ray.util.placement_group.call_count


@pytest.mark.parametrize(("given", "visible"), [([], ""), ([3], "3")])
def test_a_worker_sees_only_the_gpu_that_ray_gave_it(given, visible, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.get_gpu_ids", lambda: given)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(on_ray, "use_copies", lambda code, folder: None)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1,2,3"):
        worker = on_ray._Worker()
        worker.prepare(version("etude"), str(tmp_path), {})
        worker._copies.cleanup()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_a_worker_that_its_node_stops_is_started_again(runs, monkeypatch):
    import ray

    endings = [on_ray.Ending(runs.folder, 1, 15), on_ray.Ending(runs.folder, 3, None)]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(on_ray, "_attempt", lambda *arguments: endings.pop(0))
    assert on_ray.train_on_ray(runs.config({"run.ray.address": "auto"})).step == 3
