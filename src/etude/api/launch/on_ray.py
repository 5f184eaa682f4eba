"""Trains on a Ray cluster, with one actor for each rank. If an actor is lost, all are started again."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace as with_fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from etude.api.launch.session import Ending, folder_of, train_as
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import RankLost, RunError, UserError
from etude.runs.display import notes_on_stderr
from etude.runs.folder import RunFolder
from etude.runs.stopping import StopRequest
from etude.system.user_code import code_beside, named_file, use_copies

log = logging.getLogger("etude")

_SECONDS_TO_END = 15


def train_on_ray(config: Config) -> Ending:
    assert config.run.ray is not None
    folder, address, restarts = RunFolder(folder_of(config)), config.run.ray.address, config.run.ray.restarts
    config = replace(config, {"run.dir": str(folder.path)})
    code = code_beside(filter(None, (named_file(path) for path in config.user_code if isinstance(path, str))))
    stop_request = StopRequest(folder.stop_file)
    with notes_on_stderr(), _connected(address) as ray, stop_request.listening():
        for attempt in range(restarts + 1):
            try:
                ending = _attempt(ray, config, code, stop_request)
                if ending.signal and not stop_request.signal:
                    raise RankLost("Its node told it to stop.")
                return with_fields(ending, signal=stop_request.signal)
            except RankLost as error:
                cause = error.args[0]
                stop_request.drop_passed_on()  # a worker's SIGTERM was meant for that worker, and not for the run
                if stop_request:
                    break
                if attempt < restarts:
                    log.warning(f"A worker was lost. Going on from the last checkpoint ({attempt + 1} of {restarts}).")
    failure = RunError(f"A worker was lost, after {attempt} restarts (run.ray.restarts). {cause}")
    if status := folder.status():
        folder.write_status("failed", status["step"], status["steps"], str(failure))
    raise failure


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise UserError(f"run.ray.address: no cluster answers at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _attempt(ray: Any, config: Config, code: dict[str, bytes], stop_request: StopRequest) -> Ending:
    assert config.run.dir is not None
    folder = Path(config.run.dir)
    with _reporting_losses(ray), _workers(ray, config, stop_request) as workers:
        nearest = next(parent for parent in (folder, *folder.parents) if parent.exists())
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".etude-") as mark:
            hosts = ray.get([worker.prepare.remote(version("etude"), mark.name, code) for worker in workers])
        port = ray.get(workers[0].listen.remote(hosts[0], len(workers)))
        pending = [worker.train.remote(config, rank, hosts, port) for rank, worker in enumerate(workers)]
        ranks = list(pending)
        errors: list[Exception] = []
        while ranks[0] in pending and not errors:
            if stop_request.signal:
                stop_request.pass_on()
            ended, pending = ray.wait(pending, timeout=0.5)
            errors = list(_errors(ray, ended))
        if not errors:
            return ray.get(ranks[0])  # type: ignore[no-any-return]
        # Wait for every rank: rank 0 may be writing the run's status, and any rank may hold the root cause.
        ended, _ = ray.wait(ranks, num_returns=len(ranks), timeout=_SECONDS_TO_END)
        errors = list(_errors(ray, ended))
        for worker in workers:  # none may outlive its attempt, and write to the folder during the next
            ray.kill(worker)
        ray.wait(ranks, num_returns=len(ranks), timeout=_SECONDS_TO_END)
        raise min(errors, key=lambda error: isinstance(error, RankLost))


def _errors(ray: Any, ended: list[Any]) -> Iterator[Exception]:
    """Yields the error of each ended call that failed, or whose worker was lost."""
    for call in ended:
        try:
            with _reporting_losses(ray):
                result = ray.get(call)
        except RankLost as error:
            result = error
        if isinstance(result, Exception):
            yield result


@contextmanager
def _reporting_losses(ray: Any) -> Iterator[None]:
    """Raises `RankLost` in place of Ray's errors for a worker that has died."""
    try:
        yield
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError) as error:
        raise RankLost(str(error).strip().splitlines()[0]) from None


@contextmanager
def _workers(ray: Any, config: Config, stop_request: StopRequest) -> Iterator[list[Any]]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    assert config.run.ray is not None
    size, cpus, device = config.run.processes, config.run.ray.cpus, config.model.device
    gpus = int(device == "cuda" or (device == "auto" and _has_gpus(ray)))
    group = _reserve(ray, size, cpus, gpus, stop_request)
    if device == "auto" and not gpus and _has_gpus(ray):  # the nodes that were started for the workers have them
        ray.util.remove_placement_group(group)
        gpus = 1
        group = _reserve(ray, size, cpus, gpus, stop_request)
    try:
        actor = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Worker)
        places = (PlacementGroupSchedulingStrategy(group, index) for index in range(size))
        yield [actor.options(scheduling_strategy=place).remote() for place in places]
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, UserError) else error from None
    finally:
        ray.util.remove_placement_group(group)  # this also ends its actors


def _has_gpus(ray: Any) -> bool:
    """Returns whether the cluster has a GPU, or its autoscaler may start a node that has one."""
    if ray.cluster_resources().get("GPU"):
        return True
    with suppress(AttributeError):  # Ray has no public way to ask, and older releases have none at all
        return bool((ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU"))
    return False


def _reserve(ray: Any, size: int, cpus: int, gpus: int, stop_request: StopRequest) -> Any:
    """Waits for room for `size` workers, and returns their placement group."""
    group = ray.util.placement_group([{"CPU": cpus, "GPU": gpus}] * size, strategy="PACK")
    try:
        if not group.wait(10):
            log.warning(f"Waiting for the cluster to have room for {size} workers of {cpus} CPUs and {gpus} GPUs.")
        while not group.wait(1):
            if stop_request.signal:
                raise RunError("Stopped while waiting for room on the cluster.")
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return group


def _store(host: str, port: int, size: int, **options: Any) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(host, port, size, **options)


class _Worker:
    _store: Any = None

    def prepare(self, wanted: str, mark: str, code: dict[str, bytes]) -> str:
        """Checks this node's Etude version and that it sees the file `mark`, and returns the node's address.

        It also unpacks the user's `code` on the node, and hides every GPU that Ray did not give to this worker.
        """
        import ray

        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        if version("etude") != wanted:
            raise UserError(f"The node {host} has Etude {version('etude')}, and this machine {wanted}.")
        with suppress(OSError):
            os.listdir(Path(mark).parent)  # noqa: PTH208 - a network folder may answer from an old listing
        if not Path(mark).exists():
            raise UserError(
                f"run.dir: the node {host} does not see {Path(mark).parent}. Choose a folder that all nodes share."
            )
        self._copies = tempfile.TemporaryDirectory()
        use_copies(code, Path(self._copies.name))
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        return host

    def listen(self, host: str, size: int) -> int:
        """Starts the rendezvous store and returns its port.

        It listens only on the address that Ray gave this node, whereas torch by itself would listen on every address.
        """
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port: int = listener.getsockname()[1]
        self._store = _store(
            host, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def train(self, config: Config, rank: int, hosts: list[str], port: int) -> Ending | Exception:
        from etude.distributed.group import joined_group
        from etude.distributed.rendezvous import gloo_listening_at

        store = self._store or _store(hosts[0], port, len(hosts))
        try:
            with (
                gloo_listening_at(hosts, rank),
                joined_group(rank, len(hosts), 0, hosts.count(hosts[rank]), config.model.device, store) as ranks,
            ):
                return train_as(config, ranks)
        except (UserError, RunError) as error:
            return error
