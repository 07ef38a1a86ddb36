"""Read a whole model that Keras has saved."""

from pathlib import Path
from typing import Any

from vitspec.errors import VitspecError, one_line


def read(path: Path) -> Any:
    import keras

    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # zip, JSON, HDF5 and Keras each raise their own kinds
        raise VitspecError(
            f"Keras cannot load {path} ({one_line(error)}). If it is whole and has layers of your own, name a factory "
            "that imports them and calls keras.saving.load_model."
        ) from None
