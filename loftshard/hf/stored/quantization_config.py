"""What a source's config.json says of its quantization: which schemes can be decoded, and which are refused."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loftshard.base.errors import UserError

USE_THE_ORIGINAL = "Give --model the original weights, as the model's makers published them"

_KEYS = ("quantization_config", "compression_config", "quantization")
_FP8_BLOCK = (128, 128)  # transformers' default
_COMPRESSED_FORMATS = (
    "dense",
    "naive-quantized",
    "float-quantized",
    "int-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class SourceQuantization:
    """What the tensors' own headers do not tell."""

    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that share a scale, in each scheme
    integer_bits: tuple[int, ...] = ()  # the widths of its integer codes


def read_quantization(config: dict[str, Any], model_name: str) -> SourceQuantization | None:
    """None for a full-precision model. Schemes that only make copies of a released model are refused."""
    stated = next((section[key] for section in _sections(config) for key in _KEYS if section.get(key)), None)
    if stated is None:
        return None
    method = stated.get("quant_method", "its config says so") if isinstance(stated, dict) else stated
    try:
        if method in ("fp8", "mxfp8", "fbgemm_fp8") or (
            method == "modelopt" and stated["quant_algo"] == "FP8"
        ):
            return SourceQuantization((_block(stated.get("weight_block_size") or _FP8_BLOCK),))
        if method == "mxfp4":
            return SourceQuantization()
        if method == "compressed-tensors":
            return _compressed_tensors(stated, model_name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The quantization_config of {model_name} ({method}) cannot be read: {error!r}. Check config.json."
        ) from error
    raise _refusal(model_name, method)


def remove_quantization(config: dict[str, Any]) -> None:
    """Make it the config of the decoded weights."""
    for section in _sections(config):
        for key in filter(section.get, _KEYS):
            del section[key]


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A multimodal model may keep its quantization in its language model's config."""
    yield config
    for key, value in list(config.items()):
        if key.endswith("_config") and key not in _KEYS and isinstance(value, dict):
            yield from _sections(value)


def _compressed_tensors(stated: dict[str, Any], model_name: str) -> SourceQuantization:
    groups = list((stated.get("config_groups") or {}).values())
    if stated.get("transform_config"):
        raise _refusal(model_name, "compressed-tensors, with rotated weights")
    for part in (stated, *groups, stated.get("sparsity_config") or {}):
        if (layout := part.get("format") or "dense") not in _COMPRESSED_FORMATS:
            raise _refusal(model_name, f"compressed-tensors, in the format {layout}")
    schemes = [group["weights"] for group in groups if group.get("weights")]
    bits = sorted({scheme.get("num_bits", 8) for scheme in schemes if scheme.get("type", "int") == "int"})
    if odd := [width for width in bits if width not in (2, 4, 8)]:
        raise _refusal(model_name, f"compressed-tensors, at {odd[0]} bits")
    blocks = [_block(scheme["block_structure"]) for scheme in schemes if scheme.get("block_structure")]
    blocks += [(1, scheme["group_size"]) for scheme in schemes if (scheme.get("group_size") or 0) > 0]
    return SourceQuantization(tuple(blocks), tuple(bits))


def _block(stated: Any) -> tuple[int, int]:
    height, width = map(int, stated.split("x") if isinstance(stated, str) else stated)
    if min(height, width) < 1:
        raise ValueError(f"a block of {height} × {width}")
    return height, width


def _refusal(model_name: str, method: Any) -> UserError:
    return UserError(
        f"{model_name} is already quantized ({method}), and LoftQ needs the weights that it approximates. "
        f"{USE_THE_ORIGINAL}: in 16 or 32 bits, FP8, MXFP4 or compressed-tensors."
    )
