"""Tiny sources in the low-precision formats that makers publish."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

_MATRIX = re.compile(r"layers\.\d+\..*(_proj|\.w[123]|fc[12])(\.weight)?$")


def republish(folder, quantization_config, encode, pattern=_MATRIX):
    """Replace each matrix by the tensors, keyed by suffix, of `encode(weight)`. Returns the folder."""
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        parts = encode(tensor) if re.search(pattern, key) else {"": tensor}
        tensors |= {key + suffix: part.contiguous() for suffix, part in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    extra = {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(config | extra))
    return folder


def as_fp8(folder, block=(8, 8), **details):
    """With no `block`, each matrix has one scale."""

    def encode(weight):
        height, width = block or weight.shape[-2:]
        rows, columns = weight.shape[-2:]
        tiles = pad(weight.float(), (0, -columns % width, 0, -rows % height))
        tiles = tiles.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        scales = tiles.abs().amax((-3, -1), keepdim=True) / 448
        codes = (tiles / scales).flatten(-4, -3).flatten(-2)[..., :rows, :columns]
        scales = scales.squeeze(-3, -1) if block or weight.ndim > 2 else scales.squeeze()
        return {"": codes.to(torch.float8_e4m3fn), "_scale_inv": scales}

    return republish(folder, {"quant_method": "fp8", "weight_block_size": block}, encode, **details)


def as_mxfp4(folder):
    """The experts get random codes and exponents."""

    def encode(stack):
        experts, columns, rows = stack.shape
        return {
            "_blocks": torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8),
            "_scales": torch.randint(119, 123, (experts, rows, columns // 32), dtype=torch.uint8),
        }

    return republish(folder, {"quant_method": "mxfp4"}, encode, r"experts\.\w+_proj$")


def compressed_tensors_codec(layout, **weights):
    """The library's own compressor: the quantization_config, and functions to encode and to round a weight."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def compress(weight):
        rows, columns = weight.shape
        height, width = {
            "tensor": (rows, columns),
            "channel": (1, columns),
            "block": arguments.block_structure,
        }.get(arguments.strategy, (1, arguments.group_size))
        tiles = pad(weight, (0, -columns % width, 0, -rows % height))
        tiles = tiles.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        state = {"weight": weight}
        if arguments.strategy == "tensor":
            low, high = low[0], high[0]
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero_point = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        return compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero_point}, scheme)

    def encode(weight):
        return {name.removeprefix("weight"): part for name, part in compress(weight).items()}

    def rounded(weight):
        return {"": compressor.decompress(compress(weight), scheme)["weight"].bfloat16()}

    config = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }
    return config, encode, rounded


def as_int4(folder):
    config, encode, _ = compressed_tensors_codec(
        "pack-quantized", num_bits=4, strategy="group", group_size=32
    )
    return republish(folder, config, encode)
