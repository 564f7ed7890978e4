"""The choices of --objective. The first is the default."""

from loftshard.objectives.dpo import DPO
from loftshard.objectives.grpo import GRPO
from loftshard.objectives.objective import Objective
from loftshard.objectives.sft import SFT

OBJECTIVES: dict[str, type[Objective]] = {objective.name: objective for objective in (SFT, DPO, GRPO)}
