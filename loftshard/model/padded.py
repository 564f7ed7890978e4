"""Run the model on a batch in transformers' own form: ids, a padding mask, and labels with -100."""

import torch
from torch import Tensor

from loftshard.model.attention import Segments
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.head import Observer


def run_padded(
    model: QuantizedCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor | None,
    wants_logits: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The summed loss if there are labels, and the logits if they are wanted."""
    outputs = _outputs(model, input_ids, attention_mask, position_ids, wants_logits)
    logits = outputs if wants_logits else None
    if labels is None:
        return None, logits
    rows, targets, _ = _labelled(outputs, labels)
    return -model.logprobs(rows, targets, wants_logits).sum(), logits


def label_logprobs(
    model: QuantizedCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    labels: Tensor,
    observe: Observer | None = None,
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability; and which of the [rows, length - 1] next tokens are labels."""
    outputs = _outputs(model, input_ids, attention_mask, position_ids, False)
    rows, targets, supervised = _labelled(outputs, labels)
    return model.logprobs(rows, targets, observe=observe), supervised


def _outputs(
    model: QuantizedCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    as_logits: bool,
) -> Tensor:
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
    return model.outputs(inputs, _segments(model, input_ids, attention_mask, position_ids), as_logits)


def _labelled(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that predict a label, those labels, and their mask."""
    targets = labels[:, 1:].to(outputs.device)
    supervised = targets != -100
    return outputs[:, :-1][supervised], targets[supervised], supervised


def _segments(
    model: QuantizedCausalLM, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
) -> Segments | None:
    """Segments, where they mean the same as the mask: causal attention never sees padding on the right."""
    right_padded = attention_mask is None or (
        attention_mask.ndim == 2 and bool((attention_mask.long().diff(dim=1) <= 0).all())
    )
    if not (model.takes_segments or model.has_mixers) or not right_padded:
        return None
    starts = torch.zeros(input_ids.shape, dtype=torch.bool)
    starts[:, 0] = True
    if attention_mask is None and position_ids is not None:  # packed examples, as transformers reads them
        starts[:, 1:] = position_ids.cpu().diff(dim=1) != 1
    cu_seqlens = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])]).int()
    return Segments.of(cu_seqlens, model.options.device)
