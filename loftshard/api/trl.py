"""What TRL's SFTTrainer, DPOTrainer and KTOTrainer need for a `ShardedModel`. Other models are unaffected.

They would load a reference model from the shard folder, and multiply by the head's weight themselves. So their
constructors are wrapped: the reference becomes a frozen copy of the model, and the head stays our chunked one.
TRL is never imported for this. Its trainers are wrapped if and when they exist.
"""

import functools
import hashlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from loftshard.api.saved_run import own_template
from loftshard.api.tokens import shards_tokenizer, spells_alike
from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import listed_ids, stored_config
from loftshard.format.safetensors_io import tensor_bytes
from loftshard.model.padded import label_logprobs
from train.zero.partitions import Partitions

_TRAINERS = ("SFTTrainer", "DPOTrainer", "KTOTrainer")
# What TRL logs of each label, from its logits.
_STATISTICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "entropy": lambda logits, _: torch.special.entr(logits.softmax(-1)).sum(-1),
    "log_sum_sq_probs": lambda logits, _: (2 * logits.log_softmax(-1)).logsumexp(-1),
    "mean_logits": lambda logits, _: logits.mean(-1),
    "is_top1": lambda logits, targets: logits.argmax(-1) == targets,
}
# With packed examples. They say what `position_ids` does.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_REFUSED = {
    "sync_ref_model": "would average the packed weights",
    "activation_offloading": "cannot offload the fused layers' activations",
    "router_aux_loss_coef": "needs the routers' logits, and the routers are frozen",
}


@functools.cache
def adapt_trl(model_class: type) -> None:
    def visit(cls: Any) -> None:
        if cls.__module__.startswith("trl.trainer.") and cls.__name__ in _TRAINERS:
            _wrap(cls, model_class)
        elif cls.__module__.startswith("trl.") and not cls.__name__.startswith(("_", *_TRAINERS)):
            _refuse(cls, model_class)
        for subclass in cls.__subclasses__():
            visit(subclass)

    def init_subclass(cls: Any, **options: Any) -> None:
        super(Trainer, cls).__init_subclass__(**options)
        visit(cls)

    visit(Trainer)
    Trainer.__init_subclass__ = classmethod(init_subclass)


def _refuse(trainer_class: Any, model_class: type) -> None:
    stock_init = trainer_class.__init__

    @functools.wraps(stock_init)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, model_class) for each in (*args, *kwargs.values())):
            raise UserError(
                f"TRL's {trainer_class.__name__} cannot train a loftshard model. Use {', '.join(_TRAINERS)} or an "
                "--objective of the `train` command. Or write a PEFT model with `train export --format peft`, and "
                "give TRL that."
            )
        stock_init(trainer, *args, **kwargs)

    trainer_class.__init__ = init


def _wrap(trainer_class: Any, model_class: type) -> None:
    module: Any = sys.modules[trainer_class.__module__]
    stock_init, stock_head = trainer_class.__init__, getattr(module, "add_fused_lm_head", None)
    signature = inspect.signature(stock_init)

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        if isinstance(model := given.get("model"), model_class):
            if stock_head is None:
                raise UserError("This version of TRL is not supported. Run `pip install trl==1.21.0`.")
            _prepare(model, given.get("args"), given.get("peft_config"))
            given["processing_class"] = _tokenizer(model, given["args"], given.get("processing_class"))
            _precompute_only_on_disk(model, given)
            if "ref_model" in signature.parameters and given.get("ref_model") is None:
                given["ref_model"] = _frozen_copy(model)
        if isinstance(reference := given.get("ref_model"), model_class):
            _identify(reference)
        stock_init(*call.args, **call.kwargs)

    def add_head(model: Any, *args: Any, **kwargs: Any) -> None:
        assert stock_head
        (_add_head if isinstance(model, model_class) else stock_head)(model, *args, **kwargs)

    trainer_class.__init__ = init
    if stock_head:
        module.add_fused_lm_head = add_head


def _prepare(model: Any, arguments: Any, peft_config: Any) -> None:
    """Refuse what cannot work, before any data is tokenized, and add what TRL expects of a transformers model."""
    packed = model._packed
    if not getattr(arguments, "deepspeed", None) and not getattr(arguments, "deepspeed_plugin", None):
        raise UserError(
            "This model runs only under ZeRO-3. Give the trainer `args`, with "
            "`deepspeed=model.deepspeed_config(for_trainer=True)`."
        )
    if hasattr(packed, "ds_id"):
        raise UserError(
            "Another trainer or engine has run this model. Save its adapter, and give the next trainer "
            "`load_model(shards, run=...)`."
        )
    if peft_config is not None:
        raise UserError(
            "A loftshard model has its own adapter, whose rank `prep` sets. Leave peft_config out."
        )
    for name, reason in _REFUSED.items():
        if getattr(arguments, name, None):
            raise UserError(f"TRL's {name} {reason}. Leave it out.")
    template = getattr(arguments, "chat_template_path", None)
    if template and not (template.endswith((".jinja", ".j2")) and Path(template).is_file()):
        raise UserError(
            f"{template} is no .jinja file, and cloning a model's chat template resizes the embeddings. Give "
            "chat_template_path a .jinja file."
        )
    if packed.leak and (getattr(arguments, "packing", False) or getattr(arguments, "padding_free", False)):
        raise UserError(
            f"This model does not keep packed examples apart: {packed.leak}. Leave packing and padding_free out."
        )
    if (getattr(arguments, "gradient_checkpointing_kwargs", None) or {}).get("selective"):
        raise UserError(
            "Layers are recomputed whole. Leave `selective` out of gradient_checkpointing_kwargs."
        )
    arguments.router_aux_loss_coef = 0.0  # By default TRL takes the model's own, for pretraining.
    if getattr(arguments, "disable_dropout", False):
        packed.options = replace(packed.options, lora_dropout=0.0)
    model.generation_config = packed.causal_lm.generation_config
    model.add_model_tags = packed.causal_lm.add_model_tags
    # Or TRL would turn it off for each pass with no gradients.
    model.is_gradient_checkpointing = model.is_activation_checkpointing = False


def _tokenizer(model: Any, arguments: Any, given: Any) -> Any:
    """A second stage writes its chats as the first did, and no model learns an end at which its export goes on."""
    shards = shards_tokenizer(model._partitions)
    given = model.tokenizer if given is None else given
    if not hasattr(given, "tokenizer") and not spells_alike(given, shards):  # A processor is refused later.
        given, rebuilt = shards_tokenizer(model._partitions), given
        for name in ("chat_template", "eos_token", "pad_token", "padding_side", "truncation_side"):
            setattr(given, name, getattr(rebuilt, name))
        if model._partitions.world.is_main:
            note(
                "The given tokenizer does not follow the model's tokenizer.json, so `model.tokenizer` is used."
            )
    if path := getattr(arguments, "chat_template_path", None):
        template: str | None = Path(path).read_text(encoding="utf-8")
    elif template := own_template(model._partitions, given, model._template):
        given.chat_template = template
    shards.chat_template = template or shards.chat_template
    ending = getattr(arguments, "eos_token", None) or getattr(given, "tokenizer", given).eos_token
    stops = Encoder(shards, RecordSettings()).stop_ids
    stops += listed_ids(stored_config(shards, "generation_config.json").get("eos_token_id"))
    if shards.convert_tokens_to_ids(ending) not in stops:
        raise UserError(
            f"TRL would end each example with {ending!r}, at which the exported model does not stop. Keep the "
            "tokenizer's own eos_token, or give a chat template that ends a turn with that one."
        )
    return given


def _precompute_only_on_disk(model: Any, given: dict[str, Any]) -> None:
    """TRL hands rank 0's log-probabilities to the others in a file beside the data set, so that must have a folder."""
    world, held_out = model._partitions.world, given.get("eval_dataset")
    data_sets = [
        given.get("train_dataset"),
        *(held_out.values() if isinstance(held_out, dict) else [held_out]),
    ]
    in_memory = any(getattr(each, "cache_files", None) == [] for each in data_sets)
    if getattr(given["args"], "precompute_ref_log_probs", False) and in_memory and world.world_size > 1:
        given["args"].precompute_ref_log_probs = False
        if world.is_main:
            note("The data set is in memory, so the reference's log-probabilities are computed at each step.")


def _frozen_copy(model: Any) -> Any:
    """The model as it is now. It shares the frozen partitions, so only the trained ones take more memory."""
    return type(model)(replace(model._loaded, partitions=model._partitions.frozen_copy())).eval()


def _identify(reference: Any) -> None:
    """TRL caches log-probabilities under a hash of the `state_dict`, which under ZeRO-3 holds no weights."""
    partitions: Partitions = reference._partitions
    options = partitions.model.options
    digest = hashlib.sha256(
        f"{partitions.folder.manifest.model_id} {options.dtype} {options.eight_bit}".encode()
    )
    for name in sorted(options.trained):
        digest.update(tensor_bytes(partitions.parameters[name].ds_tensor.detach().cpu()))
    (total,) = partitions.world.sum(int.from_bytes(digest.digest()[:5]))
    reference.register_buffer("weights_digest", torch.tensor(int(total)))


def _add_head(model: Any, outputs: Collection[str] = ()) -> None:
    """Give `forward` TRL's argument `fused_lm_head`, which asks for each label's log-probability and `outputs`."""
    from trl.trainer.utils import FusedCausalLMOutput

    plain = functools.partial(type(model).forward, model)

    @functools.wraps(model.forward)
    def forward(*args: Any, fused_lm_head: bool = False, use_cache: bool = False, **inputs: Any) -> Any:
        for name in _BOUNDARIES:
            inputs.pop(name, None)
        if not fused_lm_head:
            return plain(*args, **inputs)
        model._check_engine()
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def observe(logits: Tensor, targets: Tensor) -> None:
            for name in names:
                seen[name].append(_STATISTICS[name](logits, targets))

        names = [name for name in _STATISTICS if name in outputs]
        logprobs, mask = label_logprobs(model._packed, *args, **inputs, observe=observe if names else None)
        values = {name: torch.cat(seen[name]) if len(logprobs) else logprobs.detach() for name in names}
        values["log_probs"] = logprobs
        padded = {
            name: each.new_zeros(mask.shape).masked_scatter(mask, each) for name, each in values.items()
        }
        return FusedCausalLMOutput(label_mask=mask, **padded)

    model.forward = forward
