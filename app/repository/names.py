"""Names come from strangers, and none may lead out of its folder."""

import re
from pathlib import Path

from engine.errors import InvalidModel, Refusal

MODEL_NAME = re.compile(r"(?!stats\Z)[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
FOLDER_NAME = re.compile(r"(?!stats\Z|\.)[^ /\\]+")
FOLDER_NAME_RULE = (
    "a model's folder cannot be named 'stats', or have a space, a backslash or over 200 bytes in "
    "its name; rename it"
)
SESSION_ID = re.compile(r"[0-9a-f]{32}")
MAX_PART_BYTES, MAX_PARTS = 255, 8


def check_model_name(name: str) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise Refusal(
            f"{name!r} cannot name a model: use up to 128 letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit; 'stats' is reserved"
        )


def can_name_folder(name: str) -> bool:
    """A folder that the operator copied in is freer than an upload."""
    return name.isprintable() and len(name.encode()) <= 200 and bool(FOLDER_NAME.fullmatch(name))


def path_within(folder: Path, name: str, *, may_link: bool = False) -> Path:
    """The place of a file that a request or a config names."""
    parts = name.split("/")
    if (
        name.isprintable()
        and "\\" not in name
        and len(parts) <= MAX_PARTS
        and all(part not in ("", "..") and len(part.encode()) <= MAX_PART_BYTES for part in parts)
        and folder in (folder / name).parents
        and (may_link or folder.resolve() in (folder / name).resolve().parents)
    ):
        return folder / name
    raise InvalidModel(
        f"the file name {name!r} must be a short relative path that stays in the model's folder, "
        "with no '..', backslash, control character or link to elsewhere"
    )
