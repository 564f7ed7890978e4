"""`RUN/adapter.safetensors`: the parameters that a run trained, to be loaded on top of its shards.

Each is unsharded and has the manifest's name and shape: a layer's flat `lora`, an embedding or head that was
trained in full, or a 16-bit layer's `packed`. It is not a PEFT adapter, and works only with the
quantized base that it was trained on. `train export` writes a PEFT adapter together with that base.

Where only some tokens' rows of a table were trained, `TABLE.rows` has what was added to them, and the header's
`token_rows` has their ids.

A checkpoint holds the same parameters, and so does `start.safetensors`: the weights that --init-from gave a run.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.console import quoted
from loftshard.base.errors import UserError
from loftshard.format.checksummed import CHECKSUM, open_checksummed
from loftshard.format.reader import ModelFolder, find_replaced
from loftshard.format.safetensors_io import TensorFile
from loftshard.run.folder import ADAPTER_NAME, Run
from loftshard.run.record import RUN_FORMAT_VERSIONS
from loftshard.run.settings import StepChoice

if TYPE_CHECKING:
    from torch import Tensor


def rows_name(table: str) -> str:
    return f"{table}.rows"


def run_metadata(
    model_id: str, step: int, token_rows: Mapping[str, list[int]] | None = None
) -> dict[str, str]:
    """The header that adapters and checkpoints share."""
    header = {"loftshard_run_version": str(RUN_FORMAT_VERSIONS[-1]), "model_id": model_id, "step": str(step)}
    return header | ({"token_rows": json.dumps(token_rows, sort_keys=True)} if token_rows else {})


def token_rows(file: TensorFile | None) -> dict[str, list[int]]:
    """By table, the ids of the rows that a file holds."""
    return json.loads(file.metadata.get("token_rows", "{}")) if file else {}


def are_token_rows(rows: Mapping[str, list[int]], shards: ModelFolder) -> bool:
    sizes = {p.name: p.shape[0] for p in shards.manifest.ordinary_parameters if len(p.shape) == 2}
    return all(
        ids and ids == sorted({each for each in ids if type(each) is int and 0 <= each < sizes.get(table, 0)})
        for table, ids in rows.items()
    )


def _fits(file: TensorFile, shards: ModelFolder) -> bool:
    """Whether each tensor is a parameter of the shards, token rows or a moment of either, and has its shape."""
    shapes = {parameter.name: parameter.shape for parameter in shards.manifest.parameters}
    with suppress(ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
        rows = {rows_name(table): (len(ids), shapes[table][1]) for table, ids in token_rows(file).items()}
        shapes |= rows | {CHECKSUM.name: CHECKSUM.shape}
        are_known = all(shapes[name.rpartition("/")[2]] == each.shape for name, each in file.entries.items())
        is_whole = rows.keys() <= file.entries.keys() and file.metadata["step"].isdecimal()
        return are_known and is_whole and are_token_rows(token_rows(file), shards)
    return False


def check_run_metadata(file: TensorFile, shards: ModelFolder) -> None:
    version = file.metadata.get("loftshard_run_version")
    if version not in [*map(str, RUN_FORMAT_VERSIONS)]:
        raise UserError(
            f"{file.path} has run format version {version}, and this loftshard reads up to version "
            f"{RUN_FORMAT_VERSIONS[-1]}. Upgrade loftshard."
        )
    if (model_id := file.metadata.get("model_id", "")) != shards.manifest.model_id:
        raise UserError(
            f"{file.path} was trained on another base model than {shards.path}, and works only with that one. "
            f"{own_shards_remedy(shards.path, model_id)}."
        )
    if not _fits(file, shards):
        raise file.fault(f"is damaged: its tensors are not those of {shards.path}")


def own_shards_remedy(given: Path, model_id: str) -> str:
    if kept := find_replaced(given, model_id):
        return f"Those shards were replaced, and kept: give --shards {quoted(kept)}"
    return "Give --shards the folder that it was trained on, or one resharded from it"


def open_adapter(run: Run, shards: ModelFolder, step: StepChoice = None) -> TensorFile | None:
    """The entries are the trained parameters, without a checkpoint's moments."""
    path = run.find_weights(step)
    if path is None:
        return None
    other = "write it again with `train --resume`" if path.name == ADAPTER_NAME else "choose another step"
    file = open_checksummed(path, f"Copy it again, or {other}.")
    check_run_metadata(file, shards)
    file.entries = {name: entry for name, entry in file.entries.items() if "/" not in name}
    run.note_choice(step)
    return file


class TrainedWeights:
    """The shards' parameters with a run's trained ones in their place. With no run, as `prep` wrote them."""

    def __init__(self, shards: ModelFolder, run: Run | None, step: StepChoice = None) -> None:
        self.shards = shards
        self._adapter = open_adapter(run, shards, step) if run else None
        self._rows = token_rows(self._adapter)
        self.trained = frozenset(self._adapter.entries if self._adapter else ()) - {
            *map(rows_name, self._rows)
        }
        # By table, the token ids whose rows were trained, where the table itself was not. `read` includes them.
        self.rows = {table: ids for table, ids in self._rows.items() if table not in self.trained}
        self.step = int(self._adapter.metadata["step"]) if self._adapter else 0

    def read(self, name: str) -> "Tensor":
        """One whole parameter. An embedding or head with any trained row is float32, where the shards' is bf16."""
        name = self.shards.manifest.parameter_by_name[name].name
        if self._adapter and name in self.trained:
            tensor = self._adapter.read(name)  # A checkpoint has it in the dtype in which it was trained.
            tensor = tensor.bfloat16() if name.endswith(".packed") else tensor.float()
        else:
            tensor = self.shards.read(name)
        if self._adapter and name in self._rows:
            tensor = tensor.float()
            tensor[self._rows[name]] += self._adapter.read(rows_name(name))
        return tensor
