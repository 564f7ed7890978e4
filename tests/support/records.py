"""A run's settings.json, for tests that train nothing."""

from loftshard.base.options import from_values
from loftshard.run.record import RunInfo
from train.run.folder import RunFolder
from train.settings import TrainSettings

_COUNTS = ("world_size", "total_steps", "warmup_steps", "micro_batch_size", "recomputed_layers")
_INFO = RunInfo(
    model_id="", data_fingerprint="", packing=True, dtype="float32", gathered_bytes_per_step=0,
    **dict.fromkeys(_COUNTS, 1),
)  # fmt: skip


def write_record(run, **values):
    RunFolder(run).save_record(from_values(TrainSettings, values), _INFO)
