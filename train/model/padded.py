"""Run a packed model on a batch in transformers' own form: ids, a padding mask, and labels with -100."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from train.model.attention import SEGMENTED, Segments, segmented
from train.model.causal_lm import QuantizedCausalLM


def run_padded(
    model: QuantizedCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor | None,
    wants_logits: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The summed loss if there are labels, and the logits if they are wanted."""
    device, causal_lm = model.options.device, model.causal_lm
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    inputs = {name: tensor.to(device) for name, tensor in given.items() if tensor is not None}
    head = causal_lm.get_output_embeddings()
    whole = wants_logits or head.transform is None
    with _attention_scope(model, input_ids, attention_mask, position_ids):
        output = (causal_lm if whole else causal_lm.get_decoder())(**inputs, use_cache=False)[0]
    if labels is None:
        return None, output
    targets = labels[:, 1:].to(device)
    supervised = targets != -100
    states, targets = output[:, :-1][supervised], targets[supervised]
    total = (
        nn.functional.cross_entropy(states.float(), targets, reduction="sum")
        if whole
        else head.loss(states, targets)
    )
    return total, output if wants_logits else None


def _attention_scope(
    model: QuantizedCausalLM, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
) -> AbstractContextManager[None]:
    """Our attention, where it means the same as the mask: causal attention never sees padding on the right."""
    right_padded = attention_mask is None or (
        attention_mask.ndim == 2 and bool((attention_mask.long().diff(dim=1) <= 0).all())
    )
    if model.config._attn_implementation != SEGMENTED or not right_padded:
        return nullcontext()
    starts = torch.zeros(input_ids.shape, dtype=torch.bool)
    starts[:, 0] = True
    if attention_mask is None and position_ids is not None:  # packed examples, as transformers reads them
        starts[:, 1:] = position_ids.cpu().diff(dim=1) != 1
    cu_seqlens = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])]).int()
    return segmented(Segments(cu_seqlens.to(model.options.device), tuple(cu_seqlens.diff().tolist())))
