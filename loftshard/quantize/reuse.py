"""Whether a quantized model can serve a job that names its source. What it was calibrated on does not matter."""

from collections.abc import Collection
from dataclasses import replace

from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.format.manifest import Manifest
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.quantize.fingerprint import SOURCE, Inputs, plain_difference
from loftshard.quantize.plan import plan_layers
from loftshard.quantize.settings import LoftqSettings

_NAMING = {"model", "revision", "trust_remote_code", "out"}


def why_not_reused(old: Manifest, settings: LoftqSettings, given: Collection[str]) -> str | None:
    """`given` names the settings that the user chose. A job that chose none takes the model as it was quantized."""
    trust, is_namesake = settings.trust_remote_code, old.source.name == settings.model
    location = locate(
        str(settings.model), settings.revision or (old.source.revision if is_namesake else None), trust
    )
    if location.revision and old.source.revision and not is_namesake:
        return f"from {old.source.name}"
    if location.revision and is_namesake and location.revision != old.source.revision:
        return f"from revision {old.source.revision}"
    source = SourceModel(location, trust)
    if source.identity.model_type != old.source.model_type:
        return f"from {old.source.name}"
    if added := old.settings.get("add_tokens"):
        source.add_tokens(load_tokenizer(location.folder, trust), added)
    if set(given) - _NAMING:
        if "calibration" not in given:
            settings = replace(settings, calibration=old.settings["calibration"])
        if difference := plain_difference(old, settings, plan_layers(source.structure, settings)):
            return difference
    if location.revision and is_namesake:
        return None
    if SOURCE not in old.settings:
        return "by a release that did not record its source"
    return None if Inputs(source, []).source == old.settings[SOURCE] else "from other weights or files"
