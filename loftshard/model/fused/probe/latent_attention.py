"""Recognize multi-head latent attention, as in DeepSeek-V3."""

from contextlib import suppress
from itertools import permutations, product

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import TOKENS
from loftshard.model.fused.probe.attention_stubs import AttentionStubs
from loftshard.model.fused.probe.norm import normalize, probe_norm
from loftshard.model.fused.probe.stubs import Mismatch, close, draw_tokens, require
from loftshard.model.fused.recipe import Bottleneck, LatentAttentionRecipe

_OTHERWISE = "its matrices neither all read its input nor form latent attention"


def probe_latent_attention(layer: nn.Module, stubs: AttentionStubs, width: int) -> LatentAttentionRecipe:
    matrices, x = stubs.matrices, draw_tokens(width)
    # The kernel reads one angle for each pair, from the first half of those that the model gives.
    require(stubs.real_angles, "its latent attention has no cosines and sines")
    require(all(torch.equal(*real.chunk(2, -1)) for real in stubs.real_angles), "its pairs have two angles")
    cos, sin = (angle.chunk(2, -1)[0].tile(2) for angle in stubs.angles)
    outputs = {path: draw_tokens(matrices.rows(path)) for path in matrices.paths}
    result, seen = matrices.run(lambda x: stubs.run(x, (cos, sin)), x, outputs)
    require(len(seen) == len(outputs), "it leaves a matrix unused")
    (attended,), (*inner, output) = stubs.calls, seen
    require(close(seen[output], attended.output.flatten(2)), "it changes attention's output")
    require(close(result, outputs[output]), "it changes the output of its last matrix")
    require(not attended.mappings, "it may pass tensors to another layer")
    extras = (attended.details.get(name) for name in ("softcap", "s_aux"))
    require(all(extra is None for extra in extras), "the fused latent attention has no soft cap and no sinks")

    first = [path for path in inner if close(seen[path], x)]
    found: dict[str, Bottleneck] = {}
    for down, path, up in product(first, stubs.norms, set(inner) - set(first)):
        with suppress(Mismatch):
            norm = probe_norm(layer, path, matrices.columns(up))
            latent = outputs[down][..., : matrices.columns(up)]
            require(latent.numel() == seen[up].numel() and latent.shape[-1] % 2 == 0, _OTHERWISE)
            normed = normalize(latent, norm, stubs.weights.get(norm.weight or "", latent))
            if close(seen[up].reshape(latent.shape), normed):
                found[down] = Bottleneck(down, norm, up)
    require(len(first) == 2 and len(found) == len(inner) - 2, _OTHERWISE)
    for name in stubs.weights.keys() - {bottleneck.norm.weight for bottleneck in found.values()}:
        raise Mismatch(f"the fused attention has no {name}")

    query, key, value = attended.qkv
    heads, angles = query.shape[2], stubs.angles_key
    for (for_queries, for_keys), interleaved in product(permutations(first), (False, True)):
        queries, keys = found.get(for_queries), found.get(for_keys)
        if (
            keys is None
            or angles is None
            or (queries and matrices.rows(for_queries) > matrices.columns(queries.up))
        ):
            continue
        shared = outputs[for_keys][:, :, None, matrices.columns(keys.up) :]
        turned, q_flat = shared.shape[-1], outputs[queries.up if queries else for_queries]
        widths = plain, _, v_width = query.shape[-1] - turned, turned, value.shape[-1]
        sizes = q_flat.shape[-1], matrices.rows(keys.up), cos.shape[-1]
        if not (
            plain > 0 < turned and sizes == (heads * (plain + turned), heads * (plain + v_width), turned)
        ):
            continue
        q_plain, q_rest = q_flat.view(1, TOKENS, heads, -1).split([plain, turned], -1)
        k_plain, v = outputs[keys.up].view(1, TOKENS, heads, -1).split([plain, v_width], -1)
        q_turned, k_turned = (_turned(part, cos, sin, interleaved) for part in (q_rest, shared))
        expected = torch.cat([q_plain, q_turned], -1), torch.cat([k_plain, k_turned.expand_as(q_rest)], -1), v
        if all(map(close, (query, key, value), expected)):
            return LatentAttentionRecipe(
                queries or for_queries, keys, output, heads, widths, interleaved, attended.scale,
                stubs.segments_key, angles, turned,
            )  # fmt: skip
    raise Mismatch("its heads are not those of latent attention")


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """With the first elements of all pairs before the second ones, wherever they were."""
    one, two = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
    c, s = (angle[:, :, None].chunk(2, -1)[0] for angle in (cos, sin))
    return torch.cat([one * c - two * s, two * c + one * s], -1)
