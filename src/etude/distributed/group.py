"""Implements `Ranks` on torch.distributed: gloo for objects and CPU tensors, and NCCL for GPU tensors."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from etude.distributed.ranks import Ranks
from etude.errors import RankLost, RunError, Unsaveable, UserError

log = logging.getLogger("etude")
T = TypeVar("T")

# The timeout is long, since a rank may wait for another's sampling or grading. A dead rank is noticed sooner, by its
# closed connections.
PATIENCE = timedelta(hours=6)
_BUCKET = 2**26


@contextmanager
def joined_group(rank: int, size: int, local_rank: int, local_size: int, device: str, store: Any) -> Iterator[Ranks]:
    """Joins the process group, whose ranks find each other through `store`, and yields its `Ranks`."""
    on_gpus = device in ("auto", "cuda") and torch.cuda.is_available()
    if on_gpus:
        if local_rank >= (count := torch.cuda.device_count()):
            raise UserError(f"run.processes: {local_size} processes need a GPU each, and this machine shows {count}.")
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    except RuntimeError as error:
        raise RunError(
            f"The run's processes could not reach each other: {error}\n"
            "On each machine, set GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0."
        ) from error
    try:
        yield _Group(rank, size, local_size)
    except BaseException:
        # On GPUs, abort: a clean NCCL shutdown would wait for the other ranks, which may be gone.
        (dist.distributed_c10d._abort_process_group if on_gpus else dist.destroy_process_group)()
        raise
    dist.destroy_process_group()


@contextmanager
def detecting_lost_ranks() -> Iterator[None]:
    """Raises `RankLost` in place of the error of a collective call whose peer is gone."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, RunError) and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            said = " ".join(str(error).split())[:400]
            raise RankLost(f"One of the run's processes is gone, or cannot be reached ({said}).") from error
        raise


@dataclass
class _Outcome:
    call: str
    result: Any = None
    error: Exception | None = None
    warnings: list[str] = field(default_factory=list)


class _Group(Ranks):
    def __init__(self, rank: int, size: int, on_this_machine: int) -> None:
        self.rank, self.size, self.on_this_machine = rank, size, on_this_machine
        self._relayed: set[str] = set()

    def gather(self, work: Callable[[], T]) -> list[T]:
        return self._exchange(work, does=True)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._exchange(work, does=self.is_rank_zero)[0]

    def sum(self, tensors: Sequence[Tensor]) -> None:
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            with detecting_lost_ranks():
                dist.all_reduce(flat)
            for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def detecting_lost_ranks(self) -> AbstractContextManager[None]:
        return detecting_lost_ranks()

    def _exchange(self, work: Callable[[], T], does: bool) -> list[T]:
        """Runs `work` if `does` is true, and all-gathers every rank's result, warnings and error."""
        local_outcome, failure = _Outcome(getattr(getattr(work, "func", work), "__qualname__", "")), None
        with _noting_warnings(local_outcome.warnings):
            try:
                local_outcome.result = self._run(work) if does else None
            except RankLost:
                raise
            except Exception as error:
                failure, local_outcome.error = error, self._portable(error)
        outcomes: list[Any] = [None] * self.size
        with detecting_lost_ranks():
            dist.all_gather_object(outcomes, local_outcome)
        self._relayed.update(local_outcome.warnings)
        for text in (text for outcome in outcomes for text in outcome.warnings if self.is_rank_zero):
            if text not in self._relayed:
                self._relayed.add(text)
                log.warning(text)
        if len(calls := {outcome.call for outcome in outcomes}) > 1:
            raise Unsaveable(f"The run's processes are no longer in step: they are at {' and '.join(sorted(calls))}.")
        for rank, outcome in enumerate(outcomes):
            if outcome.error:
                raise failure if failure and rank == self.rank else outcome.error
        return [local_outcome.result if rank == self.rank else outcome.result for rank, outcome in enumerate(outcomes)]

    def _portable(self, error: Exception) -> Exception:
        if isinstance(error, UserError | RunError | OSError):
            return error
        return Unsaveable(f"Process {self.rank} failed:\n{''.join(traceback.format_exception(error))}")


@contextmanager
def _noting_warnings(texts: list[str]) -> Iterator[None]:
    """Collects this rank's warnings in `texts`, so that rank 0, which alone prints, can show them."""

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            texts.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Groups tensors into buckets of one dtype and bounded size, for few all-reduces that need little memory."""
    for _, alike in groupby(tensors, key=lambda tensor: tensor.dtype):
        bucket: list[Tensor] = []
        count = 0
        for tensor in alike:
            if bucket and count + tensor.numel() > _BUCKET:
                yield bucket
                bucket, count = [], 0
            bucket.append(tensor)
            count += tensor.numel()
        yield bucket
