"""The file that a picture is saved to."""

import pathlib
from typing import Any

from tf_lossscale._extras import require

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def figure_for(path: str, flag: str, extra: str) -> Any:
    """Returns an empty Matplotlib figure, or fails now if it could not be saved to `path`."""
    file = pathlib.Path(path)
    if file.suffix.lower() not in _FORMATS or file.is_dir() or not file.parent.is_dir():
        raise ValueError(
            f"{flag} must be a {', '.join(_FORMATS[:3])} or .jpg file in a folder that exists, "
            f"but is {path!r}."
        )
    return require("matplotlib.figure", extra).Figure(layout="constrained")
