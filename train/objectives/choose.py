"""Which objective a data set is for."""

from loftshard.data.tokenize.store import TokenizedData
from train.objectives.dpo import DPO
from train.objectives.protocol import Objective
from train.objectives.sft import SFT


def objective_for(data: TokenizedData, beta: float) -> Objective:
    return DPO(beta, len(data)) if data.counts.pairs else SFT()
