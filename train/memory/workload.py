"""A job and its loaded model, in the terms of the memory estimate."""

from dataclasses import replace

from loftshard.hf.layer.attention import attention_implementation
from loftshard.hf.text_config import TextConfig
from loftshard.model.memory_estimate import ModelShape, Workload
from train.data.sizes import Passes
from train.optim import BlockPlan
from train.settings import JobSettings, TrainSettings
from train.zero.partitions import Partitions


def training_workload(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes
) -> tuple[ModelShape, Workload]:
    shape, work = forward_workload(settings, partitions, passes)
    sizes = {name: partitions.elements(name) for name in plan.names}
    trained = max(sum(sizes[name] for name in block) for block in plan.blocks)
    tables = {p.name for p in partitions.folder.manifest.ordinary_parameters if p.elements in shape.tables}
    return shape, replace(
        work,
        # Weight decay's anchors add 4 bytes to the 14 of a trained value.
        trained_elements=trained * 18 // 14 if settings.optimizer.weight_decay else trained,
        largest_trained=max(sizes.values()),
        trained_tables=max(sum(sizes[name] for name in tables.intersection(block)) for block in plan.blocks),
        dropout=settings.trainable.lora_dropout > 0,
    )


def forward_workload(
    settings: JobSettings, partitions: Partitions, passes: Passes
) -> tuple[ModelShape, Workload]:
    """With nothing trained."""
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    shape, paths = ModelShape.stored_in(manifest, model.causal_lm), model.paths
    eager = attention_implementation(model.config) == "eager"
    work = Workload(
        world.world_size,
        passes.tokens,
        trained_elements=0,
        largest_trained=0,
        offload=settings.ranks.offload and world.device.type != "cpu",
        accumulates=passes.accumulates,
        value_bytes=model.options.dtype.itemsize,
        fuses=model.fuses,
        compiles=paths.compiles,
        dequantizes=paths.dequantizes,
        scores=TextConfig.of(model.config).attention_heads * passes.longest if eager else 0,
        full_logits=paths.head.reason is not None,
        images=model.images is not None,
    )
    return replace(shape, tower_elements=model.images.vision.tower.elements if model.images else 0), work
