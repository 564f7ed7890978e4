"""What `transformers.Trainer` needs for a `ShardedModel`. Other models are unaffected.

Trainer asks the model nothing that every rank could answer, so its methods are wrapped instead.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from transformers import Trainer

from loftshard.api.saved_run import check_destination
from loftshard.base.errors import UserError


@functools.cache
def adapt_trainer(model_class: type, save_adapter: Callable[..., object]) -> None:
    stock_init, stock_train, stock_save = Trainer.__init__, Trainer.train, Trainer.save_model

    @functools.wraps(stock_init)
    def init(trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        ours = isinstance(model, model_class)
        # On CPU, accelerate takes a DeepSpeed job for one process, and would give every rank the same rows.
        if ours and (state := PartialState()).num_processes != dist.get_world_size():
            state.backend, state.num_processes = dist.get_backend(), dist.get_world_size()
            state.process_index = state.local_process_index = dist.get_rank()
        stock_init(trainer, model, *args, **kwargs)
        if ours:
            _refuse_other_kernels(trainer.args)
            _smooth_next_tokens(trainer)

    @functools.wraps(stock_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        engine = getattr(trainer, "deepspeed", None)
        ours = isinstance(trainer.model, model_class)
        if ours and engine is not None and trainer.optimizer is None:
            raise UserError(
                "Under ZeRO-3, a Trainer that has only evaluated cannot go on to train. "
                "Pass eval_on_start=True to TrainingArguments in place of calling evaluate() first."
            )
        if ours:
            check_destination(trainer.model._partitions, Path(trainer.args.output_dir))
        return stock_train(trainer, *args, **kwargs)

    @functools.wraps(stock_save)
    def save_model(trainer: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # Under ZeRO-3 the stock method gathers the whole model on one rank, or saves nothing usable.
        if isinstance(trainer.model, model_class):
            run, step = output_dir or trainer.args.output_dir, trainer.state.global_step
            save_adapter(trainer.model, run, step=step, tokenizer=trainer.processing_class)
        else:
            stock_save(trainer, output_dir, *args, **kwargs)

    Trainer.__init__, Trainer.train, Trainer.save_model = init, train, save_model


def _refuse_other_kernels(arguments: Any) -> None:
    for name in ("use_liger_kernel", "torch_compile"):
        if getattr(arguments, name):
            raise UserError(
                f"A loftshard model brings its own kernels. Leave {name} out of TrainingArguments."
            )


def _smooth_next_tokens(trainer: Any) -> None:
    """Trainer shifts smoothed labels only for classes that it knows by name, and would teach this one to copy."""
    if smoother := trainer.label_smoother:
        trainer.label_smoother = lambda *args, **kwargs: smoother(*args, **{**kwargs, "shift_labels": True})
