"""`prep plan`: predict disk, RAM and GPU memory from a model's config alone, and say what fits."""

import json
from dataclasses import replace
from typing import Any

from loftshard.base.console import note, size_text
from loftshard.format.layout import BIT_WIDTHS, MatrixSpec, lay_out
from loftshard.model.memory_estimate import ModelShape
from loftshard.quantize.settings import choose_model
from prep.predict import predict
from prep.settings import PlanSettings

_SAMPLING = {
    True: "Sampling: each GPU holds the whole packed model, and decodes on its own.",
    False: "Sampling: the packed model does not fit one GPU, so each layer is gathered for each token. That is slow.",
}


def run_plan(settings: PlanSettings, as_json: bool) -> str:
    name, shown = choose_model(settings.model)
    note(f"Model: {shown}")
    plan = predict(read_shape(name, settings), settings, settings.gpu_memory, settings.ram)
    return json.dumps(plan, indent=1) if as_json else _as_text(plan, settings)


def read_shape(name: str, settings: PlanSettings) -> ModelShape:
    from loftshard.hf.hub import locate
    from loftshard.hf.source import SourceModel
    from loftshard.hf.structure import check_forward
    from loftshard.hf.vision.tower import vision_elements
    from loftshard.quantize.plan import wanted_rank

    source = SourceModel(
        locate(name, trust_remote_code=settings.trust_remote_code), settings.trust_remote_code
    )
    sites = source.structure.layers
    check_forward(source.meta_model, sites)
    # An average between two widths is modelled as some layers at each.
    lower = max(bits for bits in BIT_WIDTHS if bits <= settings.bits)
    upper = min(bits for bits in BIT_WIDTHS if bits >= settings.bits)
    wide_layers = round(len(sites) * (settings.bits - lower) / max(upper - lower, 1))
    layers = []
    for index, site in enumerate(sites):
        bits = upper if index < wide_layers else lower
        ranks = {m: m.lora_rank(wanted_rank(m, settings.rank, settings.expert_rank)) for m in site.matrices}
        matrices = [
            MatrixSpec(m.name, m.rows, m.columns, bits, None, r, 1, m.experts) for m, r in ranks.items()
        ]
        layers.append(lay_out(site.name, matrices))
    ordinary = [*source.structure.outer, *(name for site in sites for name in site.ordinary)]
    shapes = {name: tuple(source.meta_model.get_parameter(name).shape) for name in ordinary}
    tower = vision_elements(source.meta_model, source.config, settings.trust_remote_code)
    return replace(ModelShape.of(tuple(layers), shapes, source.meta_model), tower_elements=tower)


def _as_text(plan: dict[str, Any], settings: PlanSettings) -> str:
    disk, one = plan["disk_bytes"], plan["stage_one"]
    lines = [
        f"Predictions for {plan['parameters'] / 1e9:.2f} billion parameters at {settings.bits:g} bits, rank "
        f"{settings.rank}, on {settings.gpus} × {size_text(settings.gpu_memory)}:",
        "",
        f"Disk        source {size_text(disk['source'])}, stage one {size_text(disk['stage_one'])}, "
        f"shards {size_text(disk['shards'])}",
        f"prep loftq  {size_text(one['gpu_bytes'])} on one GPU (or in RAM, with none), "
        f"{size_text(one['ram_bytes'])} of RAM",
        "",
        f"{'':35}{'Memory per GPU, recomputing':<28}RAM",
        f"{'':35}{'every layer':<14}{'none':<14}{'per rank':<12}Fits",
    ]
    for way in plan["training"]:
        verdict = _verdict(way, plan["layers"])
        lines.append(
            f"{'train ' + way['flags']:<35}{size_text(way['gpu_bytes_all_recomputed']):<14}"
            f"{size_text(way['gpu_bytes_none_recomputed']):<14}{size_text(way['ram_bytes_per_rank']):<12}{verdict}"
        )
    for way in [way for way in plan["training"] if way["fits"] and "samples_with_whole_model" in way][:1]:
        lines += ["", _SAMPLING[way["samples_with_whole_model"]]]
    if wider := plan["widest_pass"]:
        command, peak = f"train {wider['flags']}".strip(), size_text(wider["gpu_bytes"])
        lines += [
            "",
            f"On a slow link, `{command}` may widen a pass to {wider['micro_batch_size']} sequences. It then takes "
            f"{peak} of each GPU, and {size_text(wider['ram_bytes_per_rank'])} of RAM per rank.",
            f"Fits with that pass: {_verdict(wider, plan['layers'])}",
        ]
    if seeing := plan["with_images"]:
        tower, peak = size_text(plan["vision_tower_bytes"]), size_text(seeing["gpu_bytes"])
        lines += [
            "",
            f"With images, each GPU also holds the vision tower, of {tower}. Plain `train` then takes {peak}.",
            f"Fits with images: {_verdict(seeing, plan['layers'])}",
        ]
    fewest = plan["fewest_gpus"]
    lines += [
        "",
        f"About {size_text(max(plan['usable_gpu_bytes'], 0))} of each GPU is usable. "
        + (
            f"Plain `train` needs at least {fewest} such GPU(s)."
            if fewest
            else "No number of them is enough for plain `train`."
        ),
    ]
    if not plan["fits"]:
        lines.append(
            f"It does not fit. Use more GPUs{' or RAM' if settings.ram else ''}, fewer --bits, or a smaller "
            "--micro-batch-size, --seq-len or --rank."
        )
    return "\n".join(lines)


def _verdict(way: dict[str, Any], layers: int) -> str:
    if not way["fits"]:
        return "no"
    more = ["tiled"] * way["tiled"] + [f"offloading {way['offloaded_layers']}"] * bool(
        way["offloaded_layers"]
    )
    more += [f"keeping {way['kept_gathered_layers']} gathered"] * bool(way["kept_gathered_layers"])
    size = f": {size_text(way['gpu_bytes'])}" if more else ""
    return ", ".join([f"yes, recomputing {way['recomputed_layers']} of {layers} layers", *more]) + size
