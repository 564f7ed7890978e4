"""What each part of a decoder layer keeps for backward, worked out from the shapes of its parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.hf.text_config import TextConfig

Shapes = Mapping[str, tuple[int, ...]]

# Values kept for each output of a recurrent mixer's matrices. Fitted to the peaks of Qwen3.5-9B's shape.
_MIXER_FACTOR = 4.5
_COMPILED_MIXER_FACTOR = 3.8  # fitted to what Qwen3.5-35B-A3B's keeps


@dataclass(frozen=True)
class PartActivations:
    """Values for each token, in one child of a layer that has matrices, or in its stacked experts."""

    name: str  # the child's
    fused: int
    compiled: int
    stock: int
    likely_fused: bool  # a guess, for when no model is built to probe
    experts: bool = False
    by_token: bool = True  # It treats every token alone, and so can be tiled.
    attended: int = 0  # the width of all of attention's heads together


def layer_activations(
    layer: LayerSpec, ordinary: Shapes, modules: Collection[str], mixers: Collection[str], text: TextConfig
) -> tuple[PartActivations, ...]:
    """`ordinary` has the shapes of the layer's other parameters, by their paths within it.

    `modules` has the names of all the model's modules, since a norm may have no parameter.
    """
    width = text.hidden_size
    children: dict[str, list[MatrixSpec]] = {}
    loose: list[MatrixSpec] = []  # Matrices that the layer holds itself are one part, under the first's name.
    for matrix in layer.matrices:
        child, *within = matrix.name.removeprefix(f"{layer.name}.").split(".")
        if within == ["weight"]:
            if not loose:
                children[child] = loose
            loose.append(matrix)
        else:
            children.setdefault(child, []).append(matrix)
    held = {matrix.name.removeprefix(f"{layer.name}.").split(".")[0] for matrix in layer.matrices}
    vectors = [
        path for path, shape in ordinary.items() if shape == (width,) and path.split(".")[0] not in held
    ]
    # The fused layer takes its parts in turn, each with an RMSNorm, which has no bias.
    in_turn = len(children) <= min(len(vectors), 2 + bool(loose)) and not any(
        p.endswith("bias") for p in vectors
    )
    follows = len(vectors) >= 2 * len(children) - bool(loose) or all(p.startswith("post") for p in vectors)
    norm_after = width if follows and vectors and not any(path.endswith("bias") for path in vectors) else 0

    parts = []
    for name, matrices in children.items():
        own = [path for path in ordinary if path.startswith(f"{name}.")]
        stacks, dense = [m for m in matrices if m.experts], [m for m in matrices if not m.experts]
        # The fused layer keeps a part's input, which is as wide as the output that it does not keep.
        outputs = sum(matrix.rows for matrix in dense)
        fused, stock, known = outputs + norm_after, 2 * outputs + 4 * width, True
        by_token, mixed, compiled = True, 0, 0
        if stacks:
            k, rows = text.experts_per_token, [matrix.rows for matrix in stacks]
            first = next((m.rows for m in stacks if m.columns == width), max(rows))
            routed = k * first + width
            parts.append(PartActivations(name, routed, routed, 2 * k * sum(rows), True, experts=True))
        elif f"{layer.name}.{name}" in mixers:
            fused = stock = int(_MIXER_FACTOR * outputs)
            by_token, compiled = False, int(_COMPILED_MIXER_FACTOR * outputs)
        elif "att" in name:
            mixed = max((matrix.columns for matrix in dense if matrix.rows == width), default=width)
            rows, normed = [matrix.rows for matrix in dense], 0
            if sum(matrix.columns != width for matrix in dense) > 1:
                normed = max(rows) // 3  # Latent attention keeps its latents, and a shared key for each head.
            elif any("norm" in path for path in own):  # Normed heads are copies.
                keys_and_values = 1 + (f"{layer.name}.{name}.v_norm" in modules)
                normed = mixed + (keys_and_values * min(rows) if len(dense) > 2 else 0)
            fused, by_token = fused + mixed + normed, False
        else:
            known = matrices is loose or any(
                outputs - width == 2 * matrix.columns for matrix in dense
            )  # It is gated.
            stock += 0 if known else 2 * outputs  # GELU is often written out, and keeps each step.
        # Compiled code also keeps what each GEMM reads, which the fused layer computes again.
        compiled = compiled or fused + sum({matrix.columns for matrix in dense})
        parts.append(
            PartActivations(
                name, fused, compiled, stock, in_turn and known, by_token=by_token, attended=mixed
            )
        )
    return tuple(parts)
