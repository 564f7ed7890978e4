"""`--base original`: evaluate or generate with W + ΔW, the model that `train export` writes by default.

It runs as 16-bit shards with no adapter would, and its tensors come from the export's own reader. Under ZeRO-3, rank 0
merges one layer at a time and deals it out. Each rank keeps its share of the layers in a temporary file.
"""

import copy
import mmap
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from loftshard.base.cache import cache_folder
from loftshard.base.console import Progress, size_text
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.export.settings import ExportSettings
from loftshard.export.source import use_original
from loftshard.export.weights import TrainedModel
from loftshard.format.layout import lay_out, partition_size
from loftshard.format.matrix import as_in_model, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import DTYPES, TensorEntry, tensor_bytes
from loftshard.run.folder import Run
from loftshard.run.settings import StepChoice
from train.settings import ModelSettings, WeightsSettings


def in_16_bits(shards: ModelFolder) -> ModelFolder:
    """The folder's config and buffers, under a manifest of 16-bit matrices with no adapter. It has no weights."""
    manifest = shards.manifest
    layers = tuple(
        lay_out(layer.name, [replace(m, bits=16, codebook=None, lora_rank=0) for m in layer.matrices])
        for layer in manifest.layers
    )
    packed = [
        replace(manifest.parameter_by_name[layer.packed_name], shape=(layer.packed_bytes // 2,))
        for layer in layers
    ]
    folder = copy.copy(shards)
    folder.manifest = replace(manifest, layers=layers, parameters=(*manifest.ordinary_parameters, *packed))
    return folder


class OriginalWeights:
    """Reads like `TrainedWeights`, by the names of `in_16_bits`. Making it finds the source and checks it."""

    trained: frozenset[str] = frozenset()
    rows: Collection[str] = ()

    def __init__(
        self, shards: ModelFolder, run: Run | None, settings: WeightsSettings, model: ModelSettings
    ) -> None:
        if model.compute in ("fp8", "int8"):
            raise UserError(
                f"--compute {model.compute} unpacks low-bit codes, and --base original has none. Leave it out."
            )
        trust = model.trust_remote_code
        self.shards, self._trust = in_16_bits(shards), trust
        self._layers = {layer.packed_name: layer for layer in self.shards.manifest.layers}
        self._model = TrainedModel(shards, run, ExportSettings.dtype, trust, settings.step)
        use_original(self._model, settings.model, trust)

    def at(self, step: StepChoice) -> "OriginalWeights":
        """Another step of the run, on the source that has been checked."""
        other, model = copy.copy(self), self._model
        other._model = TrainedModel(model.shards, model.run, ExportSettings.dtype, self._trust, step)
        other._model.original = model.original
        return other

    def read(self, name: str) -> Tensor:
        if not (layer := self._layers.get(name)):
            dtype = getattr(torch, DTYPES[self.shards.manifest.parameter_by_name[name].dtype][0])
            return self._model.read(name, merged=True).to(dtype)
        packed = torch.zeros(layer.packed_bytes // 2, dtype=torch.bfloat16)
        for spec in layer.matrices:
            place = view_matrix(packed, spec).codes.view(torch.bfloat16).view(spec.shape)
            as_in_model(place, spec).copy_(self._model.read(spec.name, merged=True))
        return packed


class LayersOnDisk:
    """This rank's partitions of a 16-bit model's layers, mapped from a file that has no name."""

    def __init__(self, folder: ModelFolder, world: World) -> None:
        self._manifest, self._world = folder.manifest, world
        layers = folder.manifest.layers
        sizes = [2 * partition_size(layer.packed_bytes // 2, world.world_size) for layer in layers]
        *starts, self._size_bytes = accumulate(sizes, initial=0)
        self.starts = {layer.packed_name: start for layer, start in zip(layers, starts, strict=True)}
        cache_folder().mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(cache_folder()).free < (needed := self._size_bytes * world.ranks_per_host):
            raise UserError(
                f"--base original keeps {size_text(needed)} of merged weights in {cache_folder()} while it runs, and "
                "that much is not free. Set LOFTSHARD_CACHE to a folder on another disk."
            )
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115  It lasts as long as the model.
        self._file.truncate(self._size_bytes)
        self._mapping = mmap.mmap(self._file.fileno(), self._size_bytes)

    def fill(self, weights: OriginalWeights | None) -> Iterator[tuple[str, Tensor]]:
        """This rank's partition of every parameter. Every rank calls this; only rank 0 has `weights`."""
        from train.run.checkpoint import scatter

        world, parameters = self._world, self._manifest.parameters
        with Progress("Merging", len(parameters), "weight", shown=world.is_main) as progress:
            for spec in progress.track(parameters):
                with world.sync_errors():
                    whole = weights.read(spec.name) if weights else None
                own = scatter(world, whole, TensorEntry(spec.name, spec.dtype, spec.shape))
                with world.sync_errors():
                    own = self._stored(self.starts[spec.name], own) if spec.name in self.starts else own
                yield spec.name, own

    def release(self, *_: object) -> None:
        """After each layer has run. Pages that stayed mapped would add up to the whole model."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def _stored(self, start: int, partition: Tensor) -> Tensor:
        # Through the mapping, a full disk would be a SIGBUS.
        self._file.seek(start)
        self._file.write(tensor_bytes(partition))
        self._file.flush()
        return torch.frombuffer(self._mapping, dtype=partition.dtype, count=len(partition), offset=start)
