"""What `train` and `train eval` do alike on each rank: load the shard, and fit the data to the model."""

from dataclasses import dataclass
from typing import Any

import torch

from prep.console import note, warn
from prep.distributed import World
from prep.errors import UserError
from prep.format.reader import ModelFolder
from prep.memory_estimate import default_micro_batch_size
from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.model.build import assemble
from train.model.causal_lm import QuantizedCausalLM
from train.model.isolation import isolates_examples
from train.model.options import model_options
from train.settings import ModelSettings
from train.zero.config import for_shared_accelerator, merged, read_user_config, zero_config
from train.zero.engine import Engine, check_config
from train.zero.partitions import Partitions


@dataclass(frozen=True)
class Session:
    settings: ModelSettings
    folder: ModelFolder
    world: World

    def say(self, message: str) -> None:
        if self.world.is_main:
            note(message)

    @property
    def micro_batch_size(self) -> int:
        default = 1 if self.world.device.type == "cpu" else default_micro_batch_size(self.settings.seq_len)
        return self.settings.micro_batch_size or default

    def assemble(self, trained: frozenset[str], lora_dropout: float = 0.0) -> QuantizedCausalLM:
        options = model_options(
            self.settings.compute,
            self.world.device,
            trained=trained,
            lora_dropout=lora_dropout,
            trust_remote_code=self.settings.trust_remote_code,
        )
        return assemble(self.folder, options)

    def load(self, model: QuantizedCausalLM) -> Partitions:
        if self.settings.offload and self.world.device.type == "cpu":
            self.say("--offload changes nothing on CPU, where the shards are in host memory already.")
        if model.causal_lm.get_output_embeddings().transform is None and self.world.is_main:
            warn(
                "This family's logits need its own forward, which holds them all at once and takes more memory."
            )
        with self.world.sync_errors():
            return Partitions(model, self.folder, self.world, self.settings.offload)

    def zero_config(self, model: QuantizedCausalLM, **details: Any) -> dict[str, Any]:
        config = zero_config(
            self.folder.manifest,
            self.world.world_size,
            bf16=model.options.dtype is torch.bfloat16,
            **details,
        )
        if path := self.settings.deepspeed_config:
            extra, notes = read_user_config(path)
            for message in notes:
                self.say(message)
            config = merged(config, extra)
            check_config(config, str(path))
        if self.world.shares_accelerator:
            sizes = (self.folder.manifest.parameter_by_name[name].elements for name in model.options.trained)
            return for_shared_accelerator(config, max(sizes, default=0))
        return config

    def check_fits(self, data: TokenizedData, model: QuantizedCausalLM) -> None:
        """An id or a position past the end of a table would be a crash on the device, long into the run."""
        vocab_size = model.causal_lm.get_input_embeddings().num_embeddings
        if data.max_token_id >= vocab_size:
            raise UserError(
                f"The data has the token id {data.max_token_id}, but the model has only {vocab_size} embeddings. "
                "Resize the source model's embeddings to its tokenizer, and prepare it again."
            )
        limit = getattr(model.config, "max_position_embeddings", None)
        longest = min(data.counts.longest_record, self.settings.seq_len)
        if limit and longest > limit:
            problem = f"An example has {longest:,} tokens, but the model was made for {limit:,} positions."
            if not getattr(model.config, "rope_parameters", None):
                raise UserError(f"{problem} Pass --seq-len {limit}.")
            if self.world.is_main:
                warn(f"{problem} Pass --seq-len {limit} unless you mean to extend them.")

    def can_pack(self, partitions: Partitions) -> bool:
        """Whether packing is asked for and the model is seen to keep examples apart. No engine may be running."""
        if not self.settings.packing:
            return False
        model = partitions.model
        bf16 = model.options.dtype is torch.bfloat16
        engine = Engine(partitions, zero_config(self.folder.manifest, self.world.world_size, bf16=bf16))
        with engine.evaluating() as forward:
            vocab_size = model.causal_lm.get_input_embeddings().num_embeddings
            isolated = isolates_examples(lambda batch: forward(batch, states_only=True), vocab_size)
        engine.close()
        if self.world.sum(not isolated)[0]:
            self.say(
                "This model cannot keep packed examples apart, so each gets a padded sequence of its own."
            )
            return False
        return True

    def sampler(self, data: TokenizedData, packing: bool, batch_size: int, seed: int | None) -> Sampler:
        """With no seed, the examples are not shuffled."""
        return Sampler(
            data,
            seq_len=self.settings.seq_len,
            batch_size=batch_size,
            micro_batch_size=self.micro_batch_size,
            packing=packing,
            seed=seed or 0,
            process_rank=self.world.process_rank,
            world_size=self.world.world_size,
            shuffle=seed is not None,
        )
