"""FSDP2 for a model's own code, and for the fast path, which reads the layers' weights without calling the layers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from etude.distributed.group import detecting_lost_ranks
from etude.distributed.shards import Shards, first_row, local
from etude.errors import RunError

T = TypeVar("T")


class Fsdp(Shards):
    """Shards the weights with FSDP2.

    Each decoder layer is all-gathered only while it runs. The weights outside the layers stay gathered for a whole
    pass.
    """

    split = True

    def __init__(
        self,
        network: Any,
        blocks: Sequence[nn.Module],
        chosen: Collection[nn.Parameter],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Shards the `chosen` weights. Call `fill` before any pass."""
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        left_whole = set(network.parameters()) - set(chosen)
        self._device = device
        self._units: list[Any] = [network, *blocks]
        for unit in reversed(self._units):
            fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=left_whole)
            unit.run_gathered = MethodType(lambda _, work, *inputs: work(*inputs), unit)
            register_fsdp_forward_method(unit, "run_gathered")
            # The loss is already normalised over the whole update, so the ranks' gradients are summed, not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def fill(self, readers: Mapping[str, Callable[[slice], Tensor]]) -> None:
        """Gives values to the weights that were sharded on the meta device, by name. Each rank reads only its rows."""
        network, filled = self._units[0], {}
        weights = dict(network.named_parameters(remove_duplicate=False))
        for name, read in readers.items():
            empty, start = weights[name], first_row(weights[name])
            rows = read(slice(start, start + len(local(empty)))).contiguous()
            whole = DTensor.from_local(
                rows, empty.device_mesh, empty.placements, shape=empty.shape, stride=empty.stride()
            )
            filled[id(empty)] = nn.Parameter(whole, empty.requires_grad)
        values = {name: filled[id(weight)] for name, weight in weights.items() if id(weight) in filled}
        network.load_state_dict(values, strict=False, assign=True)
        # This must see every weight that will train, and a first pass would gather the embeddings to do it.
        network._get_fsdp_state()._lazy_init()

    def run(self, module: Any, work: Callable[..., T], *inputs: Tensor) -> T:
        result: T = module.run_gathered(work, *inputs)
        return result

    def most(self, count: int) -> int:
        counts = torch.tensor(count, device=self._device)
        with detecting_lost_ranks():
            dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts)

    def gather(self) -> None:
        """Until `release`, a forward pass sends nothing, so each rank can sample for as long as it needs."""
        self._reshard_layers_after_forward(False)
        with torch.inference_mode(False), detecting_lost_ranks():
            for unit in self._units:
                unit.unshard()

    def release(self) -> None:
        self._reshard_layers_after_forward(True)
        for unit in self._units:
            unit.reshard()

    def _reshard_layers_after_forward(self, wanted: bool) -> None:
        for layer in self._units[1:]:
            layer.set_reshard_after_forward(wanted, recurse=False)


def save_sharded(tensors: dict[str, Tensor], folder: Path) -> None:
    """Saves sharded tensors: each rank writes its shards, and rank 0 joins them into one safetensors file.

    The join takes one tensor at a time. torch's usual format is avoided because it has a pickled index, and would tie
    the checkpoint's readers to torch.distributed.
    """
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=True)  # type: ignore[attr-defined]
    try:
        with detecting_lost_ranks():
            checkpoint.save(tensors, storage_writer=writer)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
        cause = next(iter(error.failures.values()))[0]
        raise RunError(f"Cannot save shards in {folder}: {cause}. Earlier checkpoints are intact.") from None
