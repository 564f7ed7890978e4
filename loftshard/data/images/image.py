"""An image of a record: where its bytes are, and how they become RGB pixels."""

import hashlib
import io
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loftshard.base.errors import UserError, first_line, import_extra

MAX_PIXELS = 80_000_000
_MAX_FILE_BYTES = 1 << 29
# Pillow reads many more, and some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


@dataclass(frozen=True)
class Image:
    source: Path | bytes | Callable[[], bytes] = field(repr=False)
    where: str = field(default="", compare=False)
    digest: str = ""  # of its bytes, once it has been tokenized

    def read(self) -> bytes:
        source = self.source
        if isinstance(source, Path):
            self.stamp()
            with self._reading():
                content = source.read_bytes()
        else:
            content = source() if callable(source) else source
        if self.digest and digest_of(content) != self.digest:
            remedy = "Restore it" if isinstance(source, Path) else "Delete the token cache"
            raise self.fault(f"has changed since the data was read. {remedy}, and run again.")
        return content

    def stamp(self) -> list[Any]:
        """What changes whenever a file's content may have. Empty for an image that its record holds."""
        if not isinstance(self.source, Path):
            return []
        with self._reading():
            status = self.source.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise self.fault(
                f"is not a file of up to {_MAX_FILE_BYTES >> 20} MiB. Give the path of an image."
            )
        return [str(self.source), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def decode(self, content: bytes | None = None) -> Any:
        """Pillow's RGB image, turned as its EXIF says. What is transparent is white."""
        pillow, operations = (
            import_extra(f"PIL.{name}", "images", "Reading images", "pillow")
            for name in ("Image", "ImageOps")
        )
        content = self.read() if content is None else content
        pillow.init()
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        too_large = f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
        try:
            header = pillow.open(io.BytesIO(content), formats=formats)
            if header.width * header.height > MAX_PIXELS:
                raise self.fault(too_large)
            header.verify()  # Decoding alone skips a PNG's checksums.
            image = pillow.open(io.BytesIO(content), formats=formats)
            image.load()
            # It turns the pixels first. Then it writes the EXIF anew, which fails on many a camera's other tags.
            with suppress(Exception):
                operations.exif_transpose(image, in_place=True)
            return _in_rgb(pillow, image)
        except UserError:
            raise
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            raise self.fault(too_large) from None
        except pillow.UnidentifiedImageError:
            raise self.fault(f"is damaged, or is none of {', '.join(_FORMATS)}. Replace it.") from None
        except Exception as error:  # Each format's decoder has errors of its own.
            raise self.fault(f"cannot be decoded ({first_line(error)}). Replace it.") from None

    def fault(self, problem: str) -> UserError:
        name = f"image {self.source}" if isinstance(self.source, Path) else "image"
        return UserError(f"{self.where}: the {name} {problem}" if self.where else f"The {name} {problem}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            remedy = "Check the path. In a data file, it is relative to that file."
            raise self.fault(f"cannot be read ({cause}). {remedy}") from None


class PlacedImage(NamedTuple):
    """An image's tokens within a sequence: those that its features replace, and the markers among them."""

    start: int
    end: int
    image: Image

    def moved(self, distance: int) -> "PlacedImage":
        return PlacedImage(self.start + distance, self.end + distance, self.image)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _in_rgb(pillow: Any, image: Any) -> Any:
    import numpy as np

    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its values are not integers of 8 or 16 bits")
        if values.max() > 255:  # Otherwise they are of 8 bits in a wider type, and would all become black.
            values = (values.astype(np.uint32) + 128) // 257
        image = pillow.fromarray(values.astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    plain = image.convert("RGB")
    plain.info.clear()  # so that no processor turns it again
    return plain
