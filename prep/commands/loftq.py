"""`prep loftq`: stage one."""

import os
from pathlib import Path

from prep.console import note, warn
from prep.settings import DEFAULT_MODEL, LoftqSettings


def run_loftq(settings: LoftqSettings) -> Path:
    import torch

    from prep.format.bits import pack_codes
    from prep.format.codebook import default_codebook
    from prep.format.layout import MatrixSpec, lay_out
    from prep.format.manifest import BUFFERS_NAME, MODEL, STAGE_ONE, Manifest, write_manifest
    from prep.format.matrix import PackedMatrix, dequantize, flatten_lora, flatten_packed
    from prep.format.publish import building
    from prep.format.scales import compress_scales, expand_scales, row_scales_for
    from prep.format.writer import copy_model_files, describe_parameter, write_tensors
    from prep.options import plain_values
    from prep.source.locate import locate
    from prep.source.model import SourceModel

    name = settings.model or os.environ.get("MODEL") or DEFAULT_MODEL
    note(f"Model: {name}")
    source = SourceModel(
        locate(name, settings.revision, settings.trust_remote_code), settings.trust_remote_code
    )
    if not source.location.has_tokenizer:
        warn(f"{name} has no tokenizer.")
    bits, read = int(settings.bits), source.checkpoint.read
    targets = tuple(part for entry in settings.target_modules for part in entry.split(","))
    generator = torch.Generator().manual_seed(settings.seed)

    def fit(spec: MatrixSpec) -> tuple[PackedMatrix, tuple[torch.Tensor, torch.Tensor] | None]:
        weight = read(spec.name).float()
        weight = (weight.mT if spec.transposed else weight).contiguous()
        r = spec.lora_rank
        if spec.codebook is None:
            a = (torch.rand(spec.lora_a_shape, generator=generator) * 2 - 1) / spec.columns**0.5
            codes = weight.bfloat16().view(-1, spec.columns).view(torch.uint8)
            return PackedMatrix(codes, None, None), (a, torch.zeros(spec.lora_b_shape)) if r else None
        padded = torch.nn.functional.pad(weight, (0, spec.padded_columns - spec.columns))
        blocks = padded.view(spec.stacked_rows, -1, spec.block_size)
        stored = scales = blocks.abs().amax(-1)
        rows = None
        if spec.scale_format == "int8":
            rows = row_scales_for(scales.amax(-1))
            stored = compress_scales(scales, rows)
            scales = expand_scales(stored, rows)
        table = torch.tensor(spec.codebook.values)
        codes = torch.bucketize(blocks / scales.clamp_min(1e-30)[..., None], (table[1:] + table[:-1]) / 2)
        matrix = PackedMatrix(pack_codes(codes.flatten(1).byte(), spec.bits), stored, rows)
        if not r:
            return matrix, None
        u, s, vh = torch.linalg.svd(weight - dequantize(matrix, spec), full_matrices=False)
        root = (s[..., :r] / spec.lora_scale).sqrt()
        return matrix, (root[..., None] * vh[..., :r, :], u[..., :r] * root[..., None, :])

    with building(settings.out, STAGE_ONE) as work:
        files = copy_model_files(source.location.folder, source.location.model_files, work)
        layers, parameters = [], []
        for index, site in enumerate(source.anatomy.layers):
            specs = []
            for m in site.matrices:
                r = settings.rank if not targets or m.label.endswith(targets) else 0
                scale = (settings.alpha or r) / r if r else 1.0
                book = default_codebook(bits) if bits < 16 else None
                specs.append(
                    MatrixSpec(
                        m.name,
                        m.rows,
                        m.columns,
                        bits,
                        book,
                        r,
                        scale,
                        m.experts,
                        m.transposed,
                        64,
                        settings.scales,
                    )
                )
            layer = lay_out(site.name, specs)
            fits = [fit(spec) for spec in layer.matrices]
            tensors = {layer.packed_name: flatten_packed(layer, [matrix for matrix, _ in fits])}
            if layer.lora_elements:
                tensors[layer.lora_name] = flatten_lora(layer, [pair for _, pair in fits])
            tensors |= {name: read(name).bfloat16() for name in site.ordinary}
            files.append(write_tensors(work / f"layer-{index:05d}.safetensors", tensors))
            parameters += [describe_parameter(name, tensor) for name, tensor in tensors.items()]
            layers.append(layer)
        for index, name in enumerate(source.anatomy.outer):
            tensor = read(name).bfloat16()
            files.append(write_tensors(work / f"outer-{index:05d}.safetensors", {name: tensor}))
            parameters.append(describe_parameter(name, tensor, source.anatomy.aliases.get(name, ())))
        if buffers := {name: read(name) for name in source.anatomy.buffers if name in source.checkpoint}:
            files.append(write_tensors(work / BUFFERS_NAME, buffers, MODEL))
        manifest = Manifest(
            STAGE_ONE,
            None,
            source.identity,
            plain_values(settings),
            tuple(layers),
            tuple(parameters),
            tuple(files),
        )
        write_manifest(work, manifest)
    return settings.out
