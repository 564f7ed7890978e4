"""Look into a stage-one or shard folder: `prep inspect` reads its manifest, and `prep verify` every file."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loftshard.base.console import Progress, printable, size_text
from loftshard.base.errors import FormatError
from loftshard.format.hub import open_folder
from loftshard.format.manifest import CARRIED, WEIGHTS, Manifest


def run_inspect(path: Path, as_json: bool) -> str:
    facts = describe(open_folder(path).manifest)
    return json.dumps(facts, indent=1) if as_json else _as_text(facts)


def describe(manifest: Manifest) -> dict[str, Any]:
    matrices = manifest.matrices
    weights = sum(matrix.weight_count for matrix in matrices)
    return {
        "kind": manifest.kind,
        "format_version": manifest.format_version,
        "model_id": manifest.model_id,
        "source": asdict(manifest.source),
        "settings": manifest.settings,
        "world_size": manifest.world_size,
        "layers": len(manifest.layers),
        "matrix_weights": weights,
        "bits_per_weight": 8 * sum(matrix.stored_bytes for matrix in matrices) / weights,
        "lora_parameters": sum(matrix.lora_a_elements + matrix.lora_b_elements for matrix in matrices),
        "other_parameters": sum(parameter.elements for parameter in manifest.ordinary_parameters),
        "weight_files": {file.name: file.size for file in manifest.files_with(WEIGHTS)},
        "carried_bytes": sum(file.size for file in manifest.files_with(CARRIED)),
        "matrices": [
            {
                "name": m.label,
                "shape": m.shape,
                "bits": m.bits,
                "lora_rank": m.lora_rank,
                "lora_scale": m.lora_scale,
            }
            for m in matrices
        ],
    }


def _as_text(facts: dict[str, Any]) -> str:
    kinds = Counter((matrix["bits"], matrix["lora_rank"]) for matrix in facts["matrices"])
    sizes = facts["weight_files"].values()
    rows = {
        "Kind": f"{facts['kind']}, format version {facts['format_version']}",
        "Source": f"{facts['source']['name']} ({facts['source']['model_type']}, {facts['layers']} layers)",
        "Model id": facts["model_id"][:16],
        "World size": facts["world_size"] or "any: not packed yet",
        "Matrices": "; ".join(f"{n} at {bits} bits, rank {r}" for (bits, r), n in sorted(kinds.items())),
        "Their weights": f"{facts['matrix_weights']:,} at {facts['bits_per_weight']:.3f} bits each, with scales",
        "LoRA": f"{facts['lora_parameters']:,} parameters",
        "Left in 16 bits": f"{facts['other_parameters']:,} parameters (embeddings, head, norms and the like)",
        "Weight files": f"{len(sizes)}, {size_text(sum(sizes))} in all, the largest {size_text(max(sizes))}",
    }
    if facts["source"]["quantization"]:
        rows["Source"] += f", published in {facts['source']['quantization']}"
    if facts["carried_bytes"]:
        rows["Carried"] = f"{size_text(facts['carried_bytes'])} of other tensors, such as a vision tower"
    return printable("\n".join(f"{title:<17}{text}" for title, text in rows.items()))


def run_verify(path: Path) -> str:
    """Raises a `FormatError` that names each file that is not as the manifest says."""
    folder = open_folder(path)
    files = folder.manifest.files
    faults: list[FormatError] = []
    with Progress("Verifying", sum(file.size for file in files), "B") as progress:
        for file in files:
            faults += folder.faults([file])
            progress.update(file.size)
    if faults:
        raise FormatError("\n".join(map(str, faults)))
    return f"{path} is whole: {len(files)} files, {size_text(sum(file.size for file in files))}."
