"""An output directory that never overwrites the user's own files."""

from pathlib import Path

from ridgeline.common.atomic_io import write_atomically
from ridgeline.errors import InputError


class OutputDirectory:
    """A directory in which only the files listed in its hidden manifest are overwritten."""

    def __init__(self, path: Path, purpose: str) -> None:
        self.path = path.expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{path} is a file. Specify an output directory.")
        self._manifest_file = self.path / f".ridgeline-{purpose}"
        names = (
            self._manifest_file.read_text(encoding="utf-8").splitlines()
            if self._manifest_file.exists()
            else []
        )
        self._previous_names = set(names)
        self._written_names: set[str] = set()

    def require_writable(self, name: str) -> None:
        """Raise `InputError` if `name` exists and is not in the manifest."""
        if (
            name not in self._previous_names
            and name not in self._written_names
            and (self.path / name).exists()
        ):
            raise InputError(
                f"{self.path / name} already exists. Move it, or choose another directory."
            )

    def write_file(self, name: str, data: bytes | str) -> None:
        self.require_writable(name)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if name not in self._previous_names and name not in self._written_names:
            with self._manifest_file.open("a", encoding="utf-8") as file:
                file.write(f"{name}\n")
        self._written_names.add(name)
        write_atomically(self.path / name, data.encode() if isinstance(data, str) else data)

    def remove_stale_files(self, suffix: str | tuple[str, ...] = "") -> None:
        """Delete files ending in `suffix` that an earlier command wrote and this one did not."""
        root = self.path.resolve()
        stale_names = {
            name for name in self._previous_names - self._written_names if name.endswith(suffix)
        }
        for name in stale_names:
            if (path := self.path / name).is_file() and path.resolve().is_relative_to(root):
                path.unlink()
        current_names = sorted((self._previous_names | self._written_names) - stale_names)
        write_atomically(
            self._manifest_file, "".join(f"{name}\n" for name in current_names).encode()
        )
