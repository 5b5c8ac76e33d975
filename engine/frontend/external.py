"""The files that hold a model's external data. They are mapped, so a write to one shows at once."""

import mmap
import os
import weakref
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from engine.errors import InvalidModel


class Stamp(NamedTuple):
    """While this stays the same, so does the file's content."""

    inode: int
    links: int
    size: int
    modified_ns: int
    changed_ns: int  # which no tool can set back, but a rename or a new owner moves too

    @classmethod
    def of(cls, file: Path | int) -> Self:
        it = os.fstat(file) if isinstance(file, int) else file.stat()
        return cls(it.st_ino, it.st_nlink, it.st_size, it.st_mtime_ns, it.st_ctime_ns)


class _Pages(mmap.mmap):
    descriptor: int
    stamp: Stamp

    def may_have_changed(self) -> bool:
        now, then = Stamp.of(self.descriptor), self.stamp
        if now.links != then.links:  # deleted or replaced, which leaves these pages as they were
            return (now.size, now.modified_ns) != (then.size, then.modified_ns)
        return now != then


class ExternalData:
    """`folder` is None for a model that came from no file. `may_link` trusts its links."""

    def __init__(self, folder: Path | None, *, may_link: bool = False) -> None:
        self._folder, self._may_link = folder, may_link
        self.stamps: dict[Path, Stamp] = {}  # of each file, from before it was read
        self._mapped = weakref.WeakValueDictionary[Path, _Pages]()

    def find(self, location: str, tensor: str) -> Path:
        is_relative = location and location[0] != "/" and {"\0", "\\"}.isdisjoint(location)
        if not is_relative or (self._folder and not self._is_within(self._folder, location)):
            raise InvalidModel(
                f"the location of the external data of tensor {tensor!r} must be a relative path "
                "that stays inside the model's folder"
            )
        if not (self._folder and (path := self._folder / location).is_file()):
            raise InvalidModel(
                f"tensor {tensor!r} is stored in the file {location!r}, which is missing; "
                "keep or send it with the model"
            )
        self.stamps.setdefault(path, Stamp.of(path))
        return path

    def _is_within(self, folder: Path, location: str) -> bool:
        if self._may_link and ".." not in PurePosixPath(location).parts:
            return True
        return folder.resolve() in (folder / location).resolve().parents

    def map(self, path: Path) -> mmap.mmap:
        """The file stays open only as long as an array lies in it."""
        if (pages := self._mapped.get(path)) is None:
            with path.open("rb") as file:
                pages = _Pages(file.fileno(), 0, access=mmap.ACCESS_READ)
                pages.descriptor, pages.stamp = os.dup(file.fileno()), self.stamps[path]
            weakref.finalize(pages, os.close, pages.descriptor)
            self._mapped[path] = pages
        return pages

    def may_have_changed(self) -> bool:
        """Whether the weights may differ from those that were loaded."""
        return any(pages.may_have_changed() for pages in self._mapped.values())
