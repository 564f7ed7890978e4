"""A DeepSpeed engine with AdamW over some of the parameters. BAdam makes a new one for each block.

Keep the right engine running for each step of a `BlockPlan`.
"""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from prep.errors import UserError
from train.data.batch import MicroBatch
from train.optim import BlockPlan
from train.zero.init import accelerator, import_deepspeed
from train.zero.partitions import Partitions
from train.zero.patches import reducing_in_the_background, spare_compiler_import, trim_host_work

deepspeed = import_deepspeed()
spare_compiler_import()

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine:
    """With no `names` it only runs forward."""

    def __init__(
        self,
        partitions: Partitions,
        config: dict[str, Any],
        names: Sequence[str] = (),
        weight_decay: float = 0.0,
    ) -> None:
        self.partitions, self.names = partitions, tuple(names)
        partitions.train_only(names)
        trained = [partitions.parameters[name] for name in names]
        self._adam = (
            torch.optim.AdamW(trained, lr=0.0, weight_decay=weight_decay, fused=True) if names else None
        )
        with _flattening_in_place():
            self.deepspeed = deepspeed.initialize(
                model=partitions.model, optimizer=self._adam, config=config
            )[0]
        trim_host_work(self.deepspeed)
        partitions.restore_masters()

    def backward(self, batch: MicroBatch, loss_scale: float, ends_step: bool) -> Tensor:
        """Add a micro-batch's gradients, which ZeRO-3 averages over the ranks. Returns its summed loss."""
        self.deepspeed.set_gradient_accumulation_boundary(ends_step)
        loss = -self.deepspeed(batch).sum()
        # Between micro-batches the host does wait, or it would gather layers ever further ahead of the device.
        with reducing_in_the_background(self.deepspeed.optimizer) if ends_step else nullcontext():
            self.deepspeed.backward(loss * loss_scale, scale_wrt_gas=False)
        return loss.detach()

    def update(self, lr: float, *values: Tensor | float) -> tuple[float, list[float]]:
        """Clip and step. Returns the norm before clipping, and each of `values` summed over the ranks.

        If the norm is not finite, nothing was changed. The values travel with it, so the host waits for the
        device once a step, and starts on the next step while the device updates.
        """
        assert self._adam is not None
        for group in self._adam.param_groups:
            group["lr"] = lr
        optimizer, sums = self.deepspeed.optimizer, []

        def norms() -> list[Tensor]:
            gradients = [gradient for group in optimizer.averaged_gradients.values() for gradient in group]
            sums.extend(self.partitions.world.sum(_sum_of_squares(gradients), *values))
            return [torch.tensor(math.sqrt(sums[0]), dtype=torch.float64, device="cpu")]

        # DeepSpeed's own makes a float64 copy of each gradient, and waits for each of its sub-groups.
        optimizer._get_norm_groups = norms
        self.deepspeed.step()
        if self.partitions.world.device.type != "cpu":
            # ZeRO-3 gathers on a stream of its own, which would read the partitions while they are updated.
            updated = accelerator().current_stream().record_event()
            optimizer._get_param_coordinator().wait_for_external_allgather_dependencies([updated])
        return math.sqrt(sums[0]), sums[1:]

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yield the model's forward, with no gradients and no dropout."""
        model = self.partitions.model
        training = model.training
        model.eval()
        try:
            with torch.no_grad():
                yield self.deepspeed
        finally:
            model.train(training)
            self._release()

    def moment(self, name: str, kind: str) -> Tensor:
        """This rank's partition of one of Adam's `MOMENTS`. It is a view, and may be written to."""
        return deepspeed.utils.safe_get_local_optimizer_state(self.partitions.parameters[name], kind)

    def start_moments(self, steps_taken: int) -> None:
        """Make the state that Adam would make at its first step, for a checkpoint to fill."""
        assert self._adam is not None
        for master in self.deepspeed.optimizer.fp32_partitioned_groups_flat:
            state = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._adam.state[master] = {"step": master.new_tensor(steps_taken), **state}

    def close(self) -> None:
        """Free the masters, moments and gradients, and leave the model ready for another engine."""
        self.partitions.keep_masters()
        self._release()
        self.deepspeed.destroy()
        for module in self.partitions.model.modules():
            # These hold the old engine, and a new one would not replace them.
            for name in ("pre_bwd_fn", "post_bwd_fn"):
                vars(module).pop(name, None)
        del self.deepspeed, self._adam
        gc.collect()

    def _release(self) -> None:
        self.deepspeed.optimizer.empty_partition_cache()


def check_config(config: dict[str, Any], where: str) -> None:
    """Let DeepSpeed read a config, so that what it rejects is a clear error before any weight is loaded."""
    try:
        deepspeed.runtime.config.DeepSpeedConfig(config)
    except Exception as error:
        raise UserError(f"DeepSpeed rejects {where}: {error}") from error


def _sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    # A CPU adds in long runs, which float32 would not bear. An accelerator adds in a tree.
    dtype = torch.float64 if tensors[0].device.type == "cpu" else torch.float32
    norms = [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    return torch.stack(norms).double().square().sum()


@contextmanager
def _flattening_in_place() -> Iterator[None]:
    """DeepSpeed joins the trained partitions by way of a copy on the host, which would dominate a BAdam switch."""
    from deepspeed.runtime.zero import stage3

    stock, stage3.defragment = stage3.defragment, _join
    try:
        yield
    finally:
        stage3.defragment = stock


def _join(partitions: list[Tensor]) -> Tensor:
    flat = partitions[0].new_empty(sum(map(len, partitions)))
    for partition, place in zip(partitions, flat.split([len(p) for p in partitions]), strict=True):
        partition.data = place.copy_(partition)
    return flat


class BlockOptimizer:
    """Gradients, masters and moments exist only for the active block, since the engine knows no other."""

    def __init__(
        self, partitions: Partitions, config: dict[str, Any], plan: BlockPlan, weight_decay: float
    ) -> None:
        self.partitions, self.plan = partitions, plan
        self._config, self._weight_decay = config, weight_decay
        self._engine: Engine | None = None
        self._visit: int | None = None
        # Dropping an engine takes a full collection. This exempts the libraries' million objects from it.
        gc.freeze()

    def engine_for(self, step_index: int) -> Engine:
        visit, _ = self.plan.locate(step_index)
        if self._engine is None or visit != self._visit:
            self.close()
            self._engine = Engine(
                self.partitions, self._config, self.plan.block_of(visit), self._weight_decay
            )
            self._visit = visit
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None
