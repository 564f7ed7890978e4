"""What `transformers.Trainer` needs for a `ShardedModel`. Other models are unaffected.

Trainer asks the model nothing that every rank could answer, so its methods are wrapped instead.
"""

import functools
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback

from loftshard.api.saved_run import check_destination
from loftshard.api.tokens import first_examples, spells_alike
from loftshard.base.errors import UserError
from train.untrained_tokens import row_lr_scales
from train.zero.engine import WeightDecay
from train.zero.partitions import Partitions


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
        if ours and engine is None:
            examples, labels = first_examples(trainer)
            _refuse_other_tokenizer(trainer, examples)
            _train_untrained_rows(trainer, set(chain(*examples)), labels)
            if trainer.args.weight_decay and trainer.optimizer is None:
                trainer.add_callback(_DecayTowardsInit(trainer.model._partitions, trainer.args))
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


def _refuse_other_tokenizer(trainer: Any, examples: list[list[int]]) -> None:
    """Only one that differs on the data at hand. Spaces that it has lost would not show there, hence the sentence."""
    own = trainer.model.tokenizer
    texts = ["The tide is low at noon.", *map(own.decode, examples)]
    for given in (trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)):
        given = getattr(given, "tokenizer", given)
        if isinstance(given, PreTrainedTokenizerBase) and not spells_alike(given, own, texts):
            raise UserError(
                "The Trainer's tokenizer gives other ids than the model's tokenizer.json, which its export loads. "
                "Tokenize the data with `model.tokenizer`."
            )


def _train_untrained_rows(trainer: Any, inputs: set[int], labels: set[int]) -> None:
    """LoRA cannot teach a model a token whose rows it never learned, such as a base model's end of turn."""
    if trainer.model._train_untrained_rows(inputs, labels) and trainer.optimizer is not None:
        raise UserError(
            "The data has tokens that the model never learned, and the given optimizer lacks their rows. Let the "
            "Trainer make its optimizer, or pass train_embeddings=True and train_head=True to load_model."
        )
    partitions, create = trainer.model._partitions, trainer.create_optimizer
    scales = row_lr_scales(partitions)

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        """At the adapter's rate, a new row would not get far enough."""
        optimizer = create(*args, **kwargs)
        for name, scale in scales.items():
            rows = partitions.parameters[name]
            group = next(each for each in optimizer.param_groups if any(p is rows for p in each["params"]))
            group["params"] = [each for each in group["params"] if each is not rows]
            optimizer.add_param_group({**group, "params": [rows], "lr": group["lr"] * scale})
        return optimizer

    if scales and trainer.optimizer is None:
        trainer.create_optimizer = create_optimizer


class _DecayTowardsInit(TrainerCallback):
    """Takes weight decay over from the optimizer, which would shrink the adapter's init and so damage the model."""

    def __init__(self, partitions: Partitions, arguments: Any) -> None:
        self._partitions = partitions
        trained = {name: each for name, each in partitions.parameters.items() if each.requires_grad}
        adapters = [name for name in trained if name.endswith((".lora", ".rows"))]
        # As in Trainer, biases and norms do not decay.
        self._names = [
            name for name in trained if name.endswith((".lora", ".packed")) or len(trained[name].ds_shape) > 1
        ]
        self._decay = WeightDecay(arguments.weight_decay, partitions, adapters)
        self._rate = arguments.weight_decay
        self._step: Callable[[float], None] | None = None
        arguments.weight_decay = 0.0
        if deepspeed := getattr(
            arguments, "hf_deepspeed_config", None
        ):  # It may name an optimizer of its own.
            deepspeed.config.get("optimizer", {}).get("params", {})["weight_decay"] = 0.0

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        args.weight_decay = self._rate  # The optimizer has been made.
        self._partitions.restore_masters()
        self._step = self._decay.of(self._partitions, self._names)

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        assert self._step
        self._step(optimizer.param_groups[0]["lr"])


def _smooth_next_tokens(trainer: Any) -> None:
    """Trainer shifts smoothed labels only for classes that it knows by name, and would teach this one to copy."""
    if smoother := trainer.label_smoother:
        trainer.label_smoother = lambda *args, **kwargs: smoother(*args, **{**kwargs, "shift_labels": True})
