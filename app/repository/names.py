"""Names come from strangers, and none may lead out of its folder."""

import re
from pathlib import Path

from engine.errors import InvalidModel, Refusal

MODEL_NAME = re.compile(r"(?!stats\Z)[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
VERSION = re.compile(r"[1-9][0-9]{0,17}")
SESSION_ID = re.compile(r"[0-9a-f]{32}")
MAX_PART_BYTES, MAX_PARTS = 255, 8


def check_model_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise Refusal(
            f"{name!r} cannot name a model: use up to 128 letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit; 'stats' is reserved"
        )


def path_within(folder: Path, name: str) -> Path:
    """The place of a file that a request or a config names."""
    parts = name.split("/")
    if (
        name.isprintable()
        and "\\" not in name
        and len(parts) <= MAX_PARTS
        and all(part not in ("", "..") and len(part.encode()) <= MAX_PART_BYTES for part in parts)
        and folder.resolve() in (folder / name).resolve().parents
    ):
        return folder / name
    raise InvalidModel(
        f"the file name {name!r} must be a short relative path that stays in the model's folder, "
        "with no '..', backslash, control character or link to elsewhere"
    )


def read_within(folder: Path, name: str) -> bytes:
    try:
        return path_within(folder, name).read_bytes()
    except OSError as error:
        raise InvalidModel(f"the file {name!r} cannot be read: {error.strerror}") from error


def read_text_within(folder: Path, name: str) -> str:
    try:
        return read_within(folder, name).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidModel(f"the file {name!r} must be saved as UTF-8: {error}") from error
