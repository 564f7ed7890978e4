"""The DeepSpeed engine with AdamW, and the optimizer that keeps the right engine running for each step.

An engine trains a fixed set of parameters. AdamW needs only one; BAdam makes a new one for each block.
"""

import atexit
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from loftshard.base.errors import UserError
from loftshard.base.float64 import in_float64
from loftshard.data.batch import MicroBatch
from train.optim import BlockPlan
from train.zero import patches
from train.zero.init import import_deepspeed
from train.zero.partitions import Partitions
from train.zero.schedule import GatherSchedule

deepspeed = import_deepspeed()
patches.skip_compiler_import()
atexit.register(
    gc.unfreeze
)  # `BlockOptimizer` freezes, after which Triton would report its own objects as leaked.

MOMENTS = ("exp_avg", "exp_avg_sq")


class WeightDecay:
    """AdamW's decoupled decay. The parameters in `anchored` decay towards their present values, and others to zero.

    An adapter's init is a part of the model, which shrinking would damage.
    """

    def __init__(self, rate: float, partitions: Partitions, anchored: Sequence[str]) -> None:
        self._rate = rate
        self._anchors = {
            name: partitions.value(name).to("cpu", torch.float32, copy=True) for name in anchored
        }

    def of(self, partitions: Partitions, names: Sequence[str]) -> Callable[[float], None]:
        """A function of the learning rate that decays the master weights of a running engine."""
        masters = {name: partitions.value(name) for name in names}
        anchors = {n: self._anchors.get(n, torch.zeros(())).to(each.device) for n, each in masters.items()}

        def decay(lr: float) -> None:
            for name, master in masters.items():
                master.lerp_(anchors[name], lr * self._rate)

        return decay


class Engine:
    """Trains the parameters in `names`. With none, it only runs forward, and has no need of DeepSpeed."""

    def __init__(
        self,
        partitions: Partitions,
        config: dict[str, Any],
        names: Sequence[str] = (),
        decay: WeightDecay | None = None,
        lr_scales: Mapping[str, float] | None = None,
    ) -> None:
        self.partitions, self.names = partitions, tuple(names)
        partitions.train_only(names)
        by_scale: dict[float, list[Any]] = {}
        for name in names:
            by_scale.setdefault((lr_scales or {}).get(name, 1.0), []).append(partitions.parameters[name])
        groups = [{"params": each, "lr_scale": scale} for scale, each in by_scale.items()]
        self._adam = torch.optim.AdamW(groups, lr=0.0, weight_decay=0.0, fused=True) if names else None
        self.deepspeed: Any = None
        if names:
            patches.trim_host_work()
            with patches.flattening_on_device():
                self.deepspeed, *_ = deepspeed.initialize(
                    model=partitions.model, optimizer=self._adam, config=config
                )
            patches.stop_fetching(self.deepspeed)
            partitions.restore_masters()
        self._schedule = GatherSchedule(partitions.model, partitions.link, partitions.kept)
        self._decay = decay.of(partitions, names) if decay else None

    def forward_backward(
        self,
        batch: MicroBatch,
        terms_of: Callable[[Tensor, MicroBatch], dict[str, Tensor]],
        loss_scale: float,
        ends_step: bool,
    ) -> dict[str, Tensor]:
        """Accumulate a micro-batch's gradients, which ZeRO-3 averages over the ranks.

        Returns the terms of its log-probabilities, among them the unscaled `loss`.
        """
        self.deepspeed.set_gradient_accumulation_boundary(ends_step)
        with self._schedule.passes(), patches.reducing_in_the_background(self.deepspeed.optimizer):
            terms = terms_of(self.deepspeed(batch), batch)
            self.deepspeed.backward(terms["loss"] * loss_scale, scale_wrt_gas=False)
        return {name: term.detach() for name, term in terms.items()}

    def update(self, lr: float, *values: Tensor | float) -> tuple[float, list[float]]:
        """Clip and step. Returns the norm before clipping, and each of `values` summed over the ranks.

        If the norm is not finite, no weight was changed. The values share the norm's all-reduce, so there is
        one host sync in a step, and the host starts on the next step while the GPU updates the weights.
        """
        assert self._adam is not None
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_scale"]
        optimizer, sums = self.deepspeed.optimizer, []

        def global_norm(gradients: list[Tensor]) -> float:
            sums.extend(self.partitions.world.sum(_sum_of_squares(gradients), *values))
            if self._decay and math.isfinite(sums[0]):
                self._decay(lr)
            return math.sqrt(sums[0])

        with patches.using_grad_norm(optimizer, global_norm):
            self.deepspeed.step()
        self._schedule.refresh()
        return math.sqrt(sums[0]), sums[1:]

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yield the model's forward, with no gradients and no dropout."""
        model = self.partitions.model
        training = model.training
        model.eval()
        try:
            with torch.no_grad(), self._schedule.passes():
                yield model
        finally:
            model.train(training)

    def all_gathered(self) -> AbstractContextManager[None]:
        """Hold the whole model, which takes `streamed_bytes` more, and make no collective call in a forward pass."""
        return self._schedule.all_gathered()

    @property
    def streamed_bytes(self) -> int:
        return self._schedule.streamed_bytes

    def moment(self, name: str, kind: str) -> Tensor:
        """This rank's partition of one of Adam's `MOMENTS`. It is a view, and may be written to."""
        return deepspeed.utils.safe_get_local_optimizer_state(self.partitions.parameters[name], kind)

    def init_moments(self, steps_taken: int) -> None:
        """Make the state that Adam would make at its first step, for a checkpoint to fill."""
        assert self._adam is not None
        for master in self.deepspeed.optimizer.fp32_partitioned_groups_flat:
            state = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._adam.state[master] = {"step": master.new_tensor(steps_taken), **state}

    def close(self) -> None:
        """Free the fp32 master weights, moments and gradients. The model is then ready for another engine."""
        self.partitions.keep_masters()
        self._schedule.close()
        if self.deepspeed:
            self.deepspeed.destroy()
            del self.deepspeed, self._adam, self._decay
            gc.collect()


def check_config(config: dict[str, Any], where: str) -> None:
    """Let DeepSpeed read a config, so that what it rejects is a clear error before any weight is loaded."""
    try:
        deepspeed.runtime.config.DeepSpeedConfig(config)
    except Exception as error:
        raise UserError(f"DeepSpeed rejects {where}: {error}") from error


def _sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    # A CPU sums sequentially, which loses too much in float32. A GPU sums in a tree.
    dtype = torch.float64 if tensors[0].device.type == "cpu" else torch.float32
    norms = [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    return in_float64(torch.stack(norms)).square().sum()


class BlockOptimizer:
    """Follows a `BlockPlan`. Only the active block has gradients, fp32 master weights and Adam moments."""

    def __init__(
        self,
        partitions: Partitions,
        config: dict[str, Any],
        plan: BlockPlan,
        decay: WeightDecay | None,
        lr_scales: Mapping[str, float],
    ) -> None:
        self.partitions, self.plan = partitions, plan
        self._config, self._decay, self._lr_scales = config, decay, lr_scales
        self._engine: Engine | None = None
        self._visit: int | None = None
        # Closing an engine runs the garbage collector. This spares it the libraries' million objects.
        gc.freeze()

    def engine_for(self, step_index: int) -> Engine:
        """The engine of the block that this step trains. Switching blocks closes the one before."""
        visit, _ = self.plan.locate(step_index)
        if self._engine is None or visit != self._visit:
            self.close()
            self._engine = Engine(
                self.partitions, self._config, self.plan.block_of(visit), self._decay, self._lr_scales
            )
            self._visit = visit
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None
