"""Reads image files, from a subfolder for each client, in which each class has a subfolder."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import layout

log = logging.getLogger(__name__)

# Pillow tells a format by content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# An image is in memory as bytes, one by one and stacked, and then as float32.
_BYTES_FOR_A_VALUE = 6


def read_folder(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """Reads `CLIENT/CLASS/FILE` or `CLASS/FILE`, with a folder such as `test` at any level.

    Args:
        folder: The folder of data.

    Returns:
        For each use, the arrays `x`, `y` and, if the folders say so, `client`.
    """
    groups = layout.by_use(folder, layout.entries(folder, layout.IMAGE_ENDINGS, by_file=False))
    found = {}
    for use, entries in groups.items():
        depth = len(entries[0].names)
        for entry in entries:
            if len(entry.names) != depth or depth not in (2, 3):
                beside = f", beside {entries[0].path}" * (entry != entries[0])
                raise InputError(
                    f"The folders of {entry.path} give no client and class{beside}. Lay all images "
                    "out as CLIENT/CLASS/FILE, or as CLASS/FILE if they have no clients."
                )
        found[use] = {
            "x": read_images([entry.path for entry in entries]),
            "y": np.array([entry.names[-2] for entry in entries]),
        }
        if depth == 3:
            found[use]["client"] = np.array([entry.names[0] for entry in entries])
    if "client" not in found["train"]:
        log.warning(
            f"Each subfolder of {folder} is read as a class, and the clients are synthetic. For "
            "your own clients, lay the images out as CLIENT/CLASS/FILE."
        )
    return found


def read_inputs(path: Path) -> np.ndarray:
    """Reads one image, or all of a folder's images in the order of their paths.

    Args:
        path: An image file, or a folder with some at any depth.
    """
    if not path.is_dir():
        return read_images([path])
    paths = [
        one for one in layout.all_files(path) if layout.ending(one.name) in layout.IMAGE_ENDINGS
    ]
    log.info(f"Read {len(paths):,} images in the order of their paths, from {paths[0]} on.")
    return read_images(paths)


def read_images(paths: Sequence[Path]) -> np.ndarray:
    """Reads images of one size as `[n, height, width, channels]` bytes, with 1 or 3 channels.

    Args:
        paths: The files. A few grey images among coloured ones get three equal channels.
    """
    images = [_read_image(paths[0])]
    size = _BYTES_FOR_A_VALUE * len(paths) * images[0].size
    limits.require_memory(size, f"{len(paths):,} images like {paths[0]}", "Make them smaller.")
    for path in paths[1:]:
        images.append(_read_image(path))
        if images[-1].shape[:2] != images[0].shape[:2]:
            own, first = (f"{x.shape[1]} by {x.shape[0]}" for x in (images[-1], images[0]))
            raise InputError(
                f"{path} has {own} pixels, and {paths[0]} has {first}. Resize all to one size."
            )
    coloured = [path for path, image in zip(paths, images, strict=True) if image.shape[2] == 3]
    # Otherwise one client's files would decide the shape of all the others' images.
    if 0 < 2 * len(coloured) <= len(paths):
        raise InputError(
            f"{coloured[0]} is saved in colour, and at least half of the images are grey. Save "
            "all in one way."
        )
    shape = (*images[0].shape[:2], 3 if coloured else 1)
    return np.stack([np.broadcast_to(image, shape) for image in images])


def _read_image(path: Path) -> np.ndarray:
    """`[height, width, channels]` bytes as a viewer shows them: upright, and on white."""
    from PIL import Image, ImageOps  # Most runs have no image files.

    try:
        with Image.open(path, formats=_FORMATS) as file:
            # A camera's JPEG may carry a preview as a second frame.
            if getattr(file, "is_animated", False) and file.format != "MPO":
                raise ValueError("it has several frames")
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):
            return np.round(np.asarray(image) / 257).astype(np.uint8)[..., None]
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have no fixed range")
        is_grey = image.mode in ("1", "L", "LA")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("L" if is_grey else "RGB")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image ({error}). Save it as PNG or JPEG, or move it out."
        ) from error
