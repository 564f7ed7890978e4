"""The options of `train` and of its `data`, `eval` and `generate`. Nothing heavy is imported here.

`train/resolve.py` makes these, and fits the defaults to the job.
"""

from train.settings.inference import EvalSettings, GenerateSettings, WeightsSettings
from train.settings.shared import JobSettings, ModelSettings, PreviewSettings, RankSettings
from train.settings.training import (
    OptimizerSettings,
    OutputSettings,
    PipelineSettings,
    ScheduleSettings,
    TrainableSettings,
    TrainSettings,
    count_layers,
)

__all__ = [
    "EvalSettings",
    "GenerateSettings",
    "JobSettings",
    "ModelSettings",
    "OptimizerSettings",
    "OutputSettings",
    "PipelineSettings",
    "PreviewSettings",
    "RankSettings",
    "ScheduleSettings",
    "TrainSettings",
    "TrainableSettings",
    "WeightsSettings",
    "count_layers",
]
