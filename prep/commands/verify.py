"""`prep verify`: read every file of a folder, and name each one that is not as the manifest says."""

from pathlib import Path

from prep.console import size_text
from prep.errors import FormatError
from prep.format.reader import ModelFolder


def run_verify(path: Path) -> str:
    from tqdm import tqdm

    folder = ModelFolder(path)
    files = folder.manifest.files
    if faults := list(folder.faults(tqdm(files, unit="file", disable=None, leave=False))):
        raise FormatError("\n".join(map(str, faults)))
    return f"{path} is whole: {len(files)} files, {size_text(sum(file.size for file in files))}."
