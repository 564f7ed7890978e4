"""A run's folder while it trains: locked, resumed, and given its settings, logs, checkpoints and adapter."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.base.options import with_values
from loftshard.data.chat.source import given_template
from loftshard.run.folder import START_NAME
from loftshard.run.logs import Evaluation, best_step, evaluations_since_best
from loftshard.run.record import CHAT_TEMPLATE_NAME, RunInfo
from train.job import TrainJob
from train.run.checkpoint import resume, save_adapter, save_checkpoint
from train.run.folder import RunFolder, claim_run_path
from train.run.metrics import NullLogger, RunLogger
from train.zero.engine import BlockOptimizer


class RunWriter:
    """Every rank makes one, and calls the same methods in the same order. Only rank 0 touches the folder.

    The folder stays locked, and the logger open, until `stack` closes.
    """

    def __init__(self, job: TrainJob, info: RunInfo, optimizer: BlockOptimizer, stack: ExitStack) -> None:
        self._info, self._optimizer, self._stack = info, optimizer, stack
        self._world = optimizer.partitions.world
        self.folder = job.out or RunFolder(self._claim_default_folder())
        self.settings = settings = with_values(job.settings, out=self.folder.path)
        self._template = given_template(settings.dataset)  # now, while its file is sure to be there
        self.logger = NullLogger()
        self.held_out_losses: dict[int, float] = {}  # by step
        with self._world.sync_errors():
            if self._world.is_main:
                stack.enter_context(self.folder.locked())
                # Again, now under the lock: another job may have used the folder while the model loaded.
                self.folder.check_usable(settings, info.model_id)
                self.folder.check_same_data(settings, info)
                if (
                    is_new := not self.folder.has_work()
                ):  # so that --resume works even if no step is ever taken
                    if job.run is not self.folder:  # An attempt that failed may have left one.
                        (self.folder.path / START_NAME).unlink(missing_ok=True)
                    self._write_settings(0)
        # From here on, a second stage needs nothing of its first.
        if self._world.broadcast_json(self._world.is_main and is_new) and settings.init_from:
            save_adapter(optimizer.partitions, self.folder.path, 0, START_NAME)

    def begin(self) -> int:
        """Resume if asked to, write the settings and open the logs. Returns the number of steps already taken."""
        world, path, total = self._world, self.folder.path, self._info.total_steps
        step = resume(self._optimizer, self.folder) if self.settings.output.resume else 0
        if step > total:
            raise UserError(f"{path} is already at step {step}, past this run's {total}. Raise --steps.")
        with world.sync_errors():
            if world.is_main:
                self._write_settings(step)
                self.logger = RunLogger(self.folder, step, total, self.settings, self._stack)
        first, losses = world.broadcast_json(
            world.is_main and [self._info.first_compared_step, [*self.folder.held_out_losses().items()]]
        )
        self._info, self.held_out_losses = replace(self._info, first_compared_step=first), dict(losses)
        return step

    def has_evaluated(self, step: int) -> bool:
        return step in self.held_out_losses or step < self._info.first_compared_step

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self.logger.evaluation(step, evaluation)
        self.held_out_losses[step] = evaluation.loss

    def is_best(self, step: int) -> bool:
        return best_step(self.held_out_losses) == step

    @property
    def out_of_patience(self) -> bool:
        patience = self.settings.held_out.patience
        return patience is not None and evaluations_since_best(self.held_out_losses) >= patience

    def save_checkpoint(self, step: int) -> None:
        self.logger.flush()
        save_checkpoint(self._optimizer, self.folder, step)

    def prune_checkpoints(self) -> None:
        if self._world.is_main:
            self.folder.keep_newest(self.settings.output.keep_checkpoints)

    def finish(self, step: int) -> None:
        if step:  # With none taken, --resume starts again.
            self.logger.flush()
            save_adapter(self._optimizer.partitions, self.folder.path, step)
        self.prune_checkpoints()

    def fail_diverged(self, finding: str, steps_taken: int) -> NoReturn:
        """The weights after `steps_taken` steps are the ones that failed."""
        with self._world.sync_errors():
            if self._world.is_main:
                self.folder.set_aside_diverged(steps_taken)
        raise UserError(
            f"{finding}, so the run stops. The checkpoints before it are kept: continue with --resume and a "
            "lower --lr."
        )

    def _claim_default_folder(self) -> Path:
        """Only now, so that a job that fails to load leaves no folder behind."""
        out = None
        with self._world.sync_errors():
            if self._world.is_main:
                out = str(claim_run_path())
                note(f"The run's folder is {out}.")
        return Path(self._world.broadcast_json(out))

    def _write_settings(self, step: int) -> None:
        settings, folder = self.settings, self.folder
        self._info = replace(self._info, first_compared_step=folder.first_compared_step(self._info, step))
        folder.save_record(settings, self._info)
        if self._template:
            folder.write_text(CHAT_TEMPLATE_NAME, self._template)
        else:  # An attempt that failed before its first step may have left one.
            (folder.path / CHAT_TEMPLATE_NAME).unlink(missing_ok=True)
