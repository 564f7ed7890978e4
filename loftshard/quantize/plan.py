"""Decide each matrix's bits and rank, from the options and a recipe's rules. It needs no weights."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from loftshard.base.errors import UserError
from loftshard.format.codebook import default_codebook, searched_codebook
from loftshard.format.layout import BIT_WIDTHS, LayerSpec, MatrixSpec, lay_out
from loftshard.hf.structure import MatrixSite, ModelStructure
from loftshard.quantize.settings import NO_CALIBRATION, LoftqSettings, experts_rank

_EVERY_MATRIX = "all-linear"  # PEFT's word for it


def plan_layers(
    structure: ModelStructure, settings: LoftqSettings, widths: Mapping[str, int] | None = None
) -> list[LayerSpec]:
    """Every layer's layout. For an average such as 2.5 bits, `widths` gives each matrix's share.

    Until those are known, the matrices stand at the widest of 2, 3 and 4 bits that the average allows.
    """
    sites = [site for layer in structure.layers for site in layer.matrices]
    targets = [part.strip() for entry in settings.target_modules for part in entry.split(",")]
    for pattern in targets:
        _require_match(pattern, sites, "--target-modules")
    for rule in settings.rules:
        _require_match(rule.match, sites, "The recipe's rule")
    uniform = int(settings.bits if settings.bits in BIT_WIDTHS else min(settings.bits, 4))

    def spec(site: MatrixSite) -> MatrixSpec:
        bits = (widths or {}).get(site.name, uniform)
        is_target = not targets or any(matches(site, pattern) for pattern in targets)
        lora_rank = wanted_rank(site, settings.rank, settings.expert_rank) if is_target else 0
        for rule in settings.rules:
            if matches(site, rule.match):
                bits = rule.bits or bits
                lora_rank = lora_rank if rule.lora_rank is None else rule.lora_rank
        return _spec(site, bits, lora_rank, settings)

    return [lay_out(layer.name, [spec(site) for site in layer.matrices]) for layer in structure.layers]


def is_routed_expert(name: str, experts: int | None) -> bool:
    """Experts are stacked in one tensor, but a model's own code may keep them as a list of modules."""
    return experts is not None or bool(re.search(r"\.experts\.\d+\.", name))


def wanted_rank(site: MatrixSite, lora_rank: int, expert_rank: int | None) -> int:
    return experts_rank(lora_rank, expert_rank) if is_routed_expert(site.name, site.experts) else lora_rank


def mixed_precision_matrices(structure: ModelStructure, settings: LoftqSettings) -> set[str]:
    """The names of the matrices that share an average --bits: those that no rule fixes, or none at a stored width."""
    if settings.bits in BIT_WIDTHS:
        return set()
    sites = (site for layer in structure.layers for site in layer.matrices)
    return {site.name for site in sites if not any(r.bits and matches(site, r.match) for r in settings.rules)}


def matches(site: MatrixSite, pattern: str) -> bool:
    """Whether the pattern matches a run of whole parts of the name: `q_proj`, `mlp`, `layers.0.*.o_proj`."""
    return pattern == _EVERY_MATRIX or fnmatchcase(f".{site.name}.", f"*.{pattern}.*")


def _require_match(pattern: str, sites: Sequence[MatrixSite], origin: str) -> None:
    if not any(matches(site, pattern) for site in sites):
        names = ", ".join(dict.fromkeys(site.label.rpartition(".")[2] for site in sites))
        raise UserError(
            f"{origin} {pattern!r} matches no matrix in the decoder layers. Their names look like "
            f"{sites[0].label}, and end in: {names}. Give a part of a name, or a pattern with *."
        )


def _spec(site: MatrixSite, bits: int, lora_rank: int, settings: LoftqSettings) -> MatrixSpec:
    lora_scale = settings.alpha / lora_rank if settings.alpha and lora_rank else 1.0
    lora_rank = site.lora_rank(lora_rank)
    if lora_rank > min(site.rows, site.columns):
        flag = "an --expert-rank" if is_routed_expert(site.name, site.experts) else "a rank"
        raise UserError(
            f"A rank of {lora_rank} is larger than {site.label}, which is {site.rows} × {site.columns}. "
            f"Use {flag} of at most {min(site.rows, site.columns)}, or give that matrix its own in a recipe."
        )
    choose_codebook = default_codebook if settings.calibration == NO_CALIBRATION else searched_codebook
    return MatrixSpec(
        name=site.name,
        rows=site.rows,
        columns=site.columns,
        bits=bits,
        codebook=choose_codebook(bits) if bits < 16 else None,
        lora_rank=lora_rank,
        lora_scale=lora_scale,
        experts=site.experts,
        transposed=site.transposed,
        scale_format=settings.scales,
    )
