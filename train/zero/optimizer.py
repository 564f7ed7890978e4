"""Keep the right engine running for each step of a `BlockPlan`."""

import gc
from typing import Any

from train.optim.blocks import BlockPlan
from train.zero.engine import Engine
from train.zero.partitions import Partitions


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
