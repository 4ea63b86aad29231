"""Emulators for the Atari ROMs that ale-py bundles."""

import hashlib
import re
from pathlib import Path

from ale_py import ALEInterface, LoggerMode, roms

from ridgeline.errors import RidgelineError


def create_emulator(game: str) -> ALEInterface:
    """An emulator with `game` loaded. It has no frame skip and no sticky actions."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    # Options take effect only before the ROM is loaded.
    emulator.setInt("random_seed", 0)
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.loadROM(str(_get_rom_path(game)))
    return emulator


def get_action_names(emulator: ALEInterface) -> tuple[str, ...]:
    """The game's minimal action set, which an agent's actions index."""
    return tuple(action.name for action in emulator.getMinimalActionSet())


def compute_rom_hash(game: str) -> str:
    """The MD5 by which ROMs are catalogued."""
    return hashlib.md5(_get_rom_path(game).read_bytes(), usedforsecurity=False).hexdigest()


def _get_rom_path(game: str) -> Path:
    # Checked here because `loadROM` exits the process if a ROM is missing.
    try:
        path = roms.get_rom_path(re.sub(r"(?<!^)(?=[A-Z])", "_", game).lower())
    except OSError:
        path = None
    if path is None:
        raise RidgelineError(f"The ROM of {game} is missing or corrupt. Reinstall ale-py.")
    return path
