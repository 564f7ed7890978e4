"""A folder that `prep` wrote, shared on the Hugging Face hub as `hf:OWNER/NAME[@REVISION]`.

The manifest, config and tokenizer are downloaded when it is opened, and each file of weights when it is first
read. So a machine fetches only what its own ranks need. All come from one commit, into the hub's own cache.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

from loftshard.base.console import note, size_text
from loftshard.base.errors import UserError, first_line
from loftshard.base.hub import is_hub_id, why_download_failed
from loftshard.format.manifest import MANIFEST_NAME, MODEL, FileSpec
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorFile

HUB_PREFIX = "hf:"


def open_folder(path: Path) -> ModelFolder:
    """Open what the user gave as --shards or --from: a local folder, or one on the hub."""
    return (
        HubFolder(str(path)) if str(path).startswith(HUB_PREFIX) and not path.exists() else ModelFolder(path)
    )


class HubFolder(ModelFolder):
    def __init__(self, name: str) -> None:
        repository, at, revision = name.removeprefix(HUB_PREFIX).partition("@")
        if not is_hub_id(repository) or (at and not revision):
            raise UserError(f"{name} is not the name of a repository. Write it as hf:OWNER/NAME[@REVISION].")
        self._name, self._repository = name, repository
        super().__init__(self._download(MANIFEST_NAME, revision or None).parent)
        self._remedy = f"Delete the file that it links to, to download it again, or upload {name} again."
        for file in self.manifest.files_with(MODEL):
            self._fetch(file)

    def check_file(self, file: FileSpec) -> None:
        self._fetch(file)
        super().check_file(file)

    def _weights_file(self, name: str) -> TensorFile:
        self._fetch(self.manifest.file_by_name[name])
        return super()._weights_file(name)

    def _fetch(self, file: FileSpec) -> None:
        if not (self.path / file.name).is_file():
            if file.role != MODEL:
                note(f"Downloading {file.name} ({size_text(file.size)}) from {self._name}.")
            commit = self.path.name
            self._download(file.name, commit, with_bar=file.role != MODEL and sys.stderr.isatty())

    def _download(self, name: str, revision: str | None, with_bar: bool = False) -> Path:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils import disable_progress_bars

        try:
            with nullcontext() if with_bar else disable_progress_bars():
                return Path(hf_hub_download(self._repository, name, revision=revision))
        except errors.RemoteEntryNotFoundError as error:
            raise UserError(
                f"{self._name} has no {name}. Upload the whole folder that `prep pack` wrote, or give a "
                "repository that holds one."
            ) from error
        except Exception as error:
            why = why_download_failed(error, self._repository) or f"{first_line(error)}. Run again."
            raise UserError(f"{name} of {self._name} cannot be downloaded: {why}") from error
