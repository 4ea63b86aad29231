"""Known differences between published Atari datasets and the environment that agents play."""

JPEG_FRAMES = "its frames were JPEG-compressed"
UNPOOLED_FRAMES = "its frames are not max-pooled, so flickering sprites are missing"
UNCHECKED_MINARI_FRAMES = "its frames may be JPEG-compressed and not max-pooled"

_GAMES_WITH_OTHER_ROM = frozenset(
    {"Amidar", "Assault", "BankHeist", "BattleZone", "Gopher", "Krull", "RoadRunner"}
)
"""The games whose ROM in atari-py 0.2.5 renders other screens than ale-py's for equal actions."""


def get_dqn_replay_mismatches(game: str) -> tuple[str, ...]:
    """The mismatches of the DQN Replay Dataset, and of RL Unplugged, which repackages it."""
    if game in _GAMES_WITH_OTHER_ROM:
        return (f"it was recorded with atari-py 0.2.5's ROM of {game}, whose screens differ",)
    return ()
