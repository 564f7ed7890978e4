"""Everything that a run needs before its first step, made on each rank."""

import math
from dataclasses import dataclass
from typing import Any

from prep.cache import mark_trained_on
from prep.console import size_text, warn
from prep.errors import UserError
from prep.footprint import split_batch
from prep.format.manifest import Manifest
from prep.options import plain_values
from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.embeddings import warn_of_untrained_tokens
from train.memory import choose_recomputed
from train.optim.blocks import BlockPlan, make_blocks, trains_full_weights
from train.optim.schedule import Schedule
from train.run_folder import FIXED_SETTINGS
from train.session import Session
from train.settings import TrainSettings
from train.zero.config import gathered_bytes, read_user_config
from train.zero.optimizer import BlockOptimizer

_WARMUP_SHARE = 0.03
# With these, ranks that were started with different settings would compute different things or hang.
_SHARED_SETTINGS = (
    *FIXED_SETTINGS,
    *("steps", "epochs", "micro_batch_size", "compute", "lr", "schedule", "warmup_steps", "weight_decay"),
    *("max_grad_norm", "lora_dropout", "eval_every", "eval_sequences", "save_every", "resume"),
)


@dataclass(frozen=True)
class Training:
    settings: TrainSettings
    optimizer: BlockOptimizer
    schedule: Schedule
    sampler: Sampler
    eval_sampler: Sampler | None
    eval_steps: int
    facts: dict[str, Any]  # what identifies the run and what its defaults came to


def prepare_training(
    session: Session, settings: TrainSettings, data: TokenizedData, eval_data: TokenizedData | None
) -> Training:
    world, manifest = session.world, session.folder.manifest
    identity = {"model_id": manifest.model_id, "data_fingerprint": data.fingerprint}
    extra = settings.deepspeed_config and read_user_config(settings.deepspeed_config)[0]
    shared = {"--eval-data": eval_data and eval_data.fingerprint, "--deepspeed-config": extra}
    _check_ranks_agree(session, {**identity, **shared})
    session.say(data.description("Data"))
    if eval_data is not None:
        session.say(eval_data.description("Held-out data"))
    rows, accumulates = split_batch(settings.batch_size, session.micro_batch_size, world.world_size)
    with world.together():
        plan = plan_blocks(settings, manifest, *outer_names(session, settings))
        model = session.assemble(frozenset(plan.names), settings.lora_dropout)
        for tokenized in (data, eval_data):
            if tokenized is not None:
                session.check_fits(tokenized, model)
        config = session.zero_config(model, max_grad_norm=settings.max_grad_norm, accumulates=accumulates)
    partitions = session.load(model)
    mark_trained_on(manifest.model_id)
    warn_of_untrained_tokens(partitions, data)
    packing = session.can_pack(partitions)
    recomputed = choose_recomputed(settings, partitions, plan, rows * settings.seq_len, accumulates)
    model.train().recompute_first(recomputed)

    sampler = session.sampler(data, packing, settings.batch_size, settings.seed)
    steps = settings.steps or math.ceil((settings.epochs or 1) * sampler.steps_per_epoch)
    warmup = int(_WARMUP_SHARE * steps) if settings.warmup_steps is None else settings.warmup_steps
    assert settings.lr is not None
    eval_sampler, eval_steps = _held_out(session, settings, eval_data, packing)
    facts = {
        **identity,
        "world_size": world.world_size,
        "total_steps": steps,
        "warmup_steps": warmup,
        "micro_batch_size": rows,
        "packing": packing,
        "dtype": str(model.options.dtype).removeprefix("torch."),
        "recomputed_layers": recomputed,
        "gathered_bytes_per_step": gathered_bytes(manifest)[0] * len(sampler.step(0).micro_batches),
    }
    _announce(session, facts, plan, sampler)
    optimizer = BlockOptimizer(partitions, config, plan, settings.weight_decay)
    schedule = Schedule(settings.lr, settings.schedule, warmup, steps)
    return Training(settings, optimizer, schedule, sampler, eval_sampler, eval_steps, facts)


def plan_blocks(
    settings: TrainSettings, manifest: Manifest, before: list[str], after: list[str]
) -> BlockPlan:
    blocks = make_blocks(manifest, settings.layers_per_block, before, after)
    if settings.optimizer == "badam":
        return BlockPlan(blocks, settings.switch_every, settings.block_order, settings.seed)
    return BlockPlan((sum(blocks, ()),))


def outer_names(session: Session, settings: TrainSettings) -> tuple[list[str], list[str]]:
    """The trained parameters outside the layers: those that go with the embeddings, and with the head."""
    if not (settings.train_embeddings or settings.train_head):
        return [], []
    manifest, causal_lm = session.folder.manifest, session.assemble(frozenset()).causal_lm
    name_of = {id(parameter): name for name, parameter in causal_lm.named_parameters()}
    before = [name_of[id(p)] for p in causal_lm.get_input_embeddings().parameters()]
    after = [name_of[id(p)] for p in causal_lm.get_output_embeddings().parameters()]
    if trains_full_weights(manifest):
        inside = tuple(f"{layer.name}." for layer in manifest.layers)
        others = [
            p for p in manifest.ordinary_parameters if not p.name.startswith((*inside, *before, *after))
        ]
        # Position tables and projections go with the embeddings, and the final norm with the head.
        before += [p.name for p in others if len(p.shape) > 1]
        after += [p.name for p in others if len(p.shape) <= 1]
    return before if settings.train_embeddings else [], after if settings.train_head else []


def _held_out(
    session: Session, settings: TrainSettings, data: TokenizedData | None, packing: bool
) -> tuple[Sampler | None, int]:
    if data is None:
        return None, 0
    if settings.eval_sequences:  # one step of a fixed shuffle: a fair sample, the same at any world size
        return session.sampler(data, packing, settings.eval_sequences, seed=0), 1
    sampler = session.sampler(data, packing, session.micro_batch_size * session.world.world_size, seed=None)
    return sampler, sampler.steps_per_epoch


def _check_ranks_agree(session: Session, identity: dict[str, Any]) -> None:
    values = plain_values(session.settings)
    own = {**identity, **{"--" + name.replace("_", "-"): values[name] for name in _SHARED_SETTINGS}}
    first = session.world.from_leader(own)
    with session.world.together():
        if different := [name for name in own if own[name] != first[name]]:
            raise UserError(
                f"Rank {session.world.process_rank} has another {different[0]} than rank 0. "
                "Give every machine the same shards, data and flags."
            )


def _announce(session: Session, facts: dict[str, Any], plan: BlockPlan, sampler: Sampler) -> None:
    world, manifest = session.world, session.folder.manifest
    trained = sum(manifest.parameter_by_name[name].elements for name in plan.names)
    packed, unpacked = gathered_bytes(manifest)
    session.say(
        f"{facts['total_steps']:,} steps ({sampler.steps_per_epoch:,} an epoch) on {world.world_size} "
        f"{world.device.type} rank(s) in {facts['dtype']}, training {trained:,} parameters. "
        f"{facts['recomputed_layers']} of {len(manifest.layers)} layers are recomputed. A step gathers "
        f"{size_text(facts['gathered_bytes_per_step'])} of layers, {packed / unpacked:.2f}× what 16 bits would."
    )
    if (
        plan.switch_every
        and facts["total_steps"] <= plan.switch_every * (len(plan.blocks) - 1)
        and world.leads
    ):
        warn(
            f"BAdam needs {plan.switch_every * len(plan.blocks):,} steps to visit its {len(plan.blocks)} blocks, "
            "so some will not be trained. Lower --switch-every, raise --layers-per-block, or train longer."
        )
