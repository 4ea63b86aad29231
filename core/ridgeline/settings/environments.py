"""Settings of the environments: the path task, Atari and Gymnasium."""

import ast
import contextlib
import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from ridgeline.common.course import DEFAULT_COURSE, normalize_course_text
from ridgeline.errors import InputError, suggest_closest
from ridgeline.settings.base import TaggedTable

TextureSet = Literal["classic", "random", "desert", "tundra", "cavern"]
SpeedFraction = Annotated[float, Meta(ge=0.05, le=1)]
MAX_SPEED_COUNT = 4
"""Maximum length of `speeds` and of `turn_rates`. With `gaze`, that gives 135 actions."""
MAX_ACTION_DELAY = 4


class PathSettings(TaggedTable, frozen=True, tag="path"):
    """First-person navigation along an elevated lane that is one block wide."""

    course: Annotated[
        str, Meta(description="Blocks ahead, then turns such as R5 or L3; or `random`.")
    ] = DEFAULT_COURSE
    pitch: Annotated[
        float, Meta(ge=-90, le=90, description="Viewing direction in degrees; negative is down.")
    ] = -45.0
    steps_per_block: Annotated[
        int, Meta(ge=1, le=1000, description="Episode time limit, in steps per course block.")
    ] = 12
    backend: Annotated[
        Literal["simulator", "malmo"], Meta(description="The built-in simulator or Minecraft.")
    ] = "simulator"
    block_reward: Annotated[
        float,
        Meta(ge=0, le=1, description="Shaping reward per new block; 0 makes the reward sparse."),
    ] = 0.1

    gaze: Annotated[
        bool, Meta(description="Add actions that change the pitch, starting from `pitch`.")
    ] = False
    gaze_rate: Annotated[
        float, Meta(ge=0.05, le=1, description="Pitch rate, as a fraction of 18° per step.")
    ] = 0.5
    speeds: Annotated[
        tuple[SpeedFraction, ...], Meta(description="Up to 4 speeds, as fractions of the maximum.")
    ] = (1.0,)
    turn_rates: Annotated[
        tuple[SpeedFraction, ...], Meta(description="Up to 4 turn rates, as fractions of 18°/step.")
    ] = (1.0,)

    training_courses: Annotated[
        int,
        Meta(
            ge=0,
            le=5000,
            description="Random courses: size of the training set; 0 for all, none held out.",
        ),
    ] = 0
    test_courses: Annotated[
        Literal["unseen", "training"],
        Meta(description="Random courses: the evaluation set, given `training_courses`."),
    ] = "unseen"

    textures: Annotated[
        tuple[TextureSet, ...],
        Meta(min_length=1, description="Simulator: texture sets, sampled per episode."),
    ] = ("classic",)
    brightness: Annotated[
        tuple[Annotated[float, Meta(ge=0.1, le=2)], ...],
        Meta(min_length=1, description="Simulator: brightness factors, sampled per episode."),
    ] = (1.0,)
    bobbing: Annotated[
        tuple[bool, ...],
        Meta(min_length=1, description="Simulator: view bobbing, sampled per episode."),
    ] = (False,)
    action_delay: Annotated[
        tuple[Annotated[int, Meta(ge=0, le=MAX_ACTION_DELAY)], ...],
        Meta(
            min_length=1,
            description="Simulator: action delays in ticks (half steps), sampled per episode.",
        ),
    ] = (0,)

    addresses: Annotated[
        tuple[str, ...],
        Meta(min_length=1, description="Minecraft: one `host:port` per instance."),
    ] = ("127.0.0.1:9000",)
    reply_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="Minecraft: timeout of one reply.")
    ] = 10.0
    restart_seconds: Annotated[
        float,
        Meta(gt=0, le=86_400, description="Minecraft: timeout for an instance to become ready."),
    ] = 180.0

    def __post_init__(self) -> None:
        # Normalized, so that runs on the same course have the same identity.
        force_setattr(self, "course", normalize_course_text(self.course))
        for name in ("speeds", "turn_rates"):  # Action names use integer percentages.
            fractions = {round(float(fraction), 2) for fraction in getattr(self, name)}
            if not 1 <= len(fractions) <= MAX_SPEED_COUNT:
                raise ValueError(
                    f"env.{name} has {len(fractions)} values. Give 1 to {MAX_SPEED_COUNT}."
                )
            force_setattr(self, name, tuple(sorted(fractions)))
        if len(set(map(split_address, self.addresses))) < len(self.addresses):
            raise ValueError("env.addresses lists an address twice. Remove the duplicate.")

    @property
    def malmo_addresses(self) -> tuple[str, ...]:
        """Addresses of the Minecraft instances; empty for the simulator."""
        return self.addresses if self.backend == "malmo" else ()

    def validate_worker_count(self, worker_count: int) -> None:
        if 0 < len(self.malmo_addresses) < worker_count:
            raise InputError(
                "Each worker needs its own Minecraft instance, and env.addresses has "
                f"{len(self.malmo_addresses)}. Add addresses, or lower agent.workers."
            )


def split_address(address: str) -> tuple[str, int]:
    """Parse `host:port`, or raise `ValueError` with the fix."""
    match = re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):([0-9]{1,5})", address.strip(), re.A)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(
            f"env.addresses cannot hold {address[:60]!r}. Use host:port, such as '127.0.0.1:9000'."
        )
    return match[1].lower(), int(match[2])


ATARI_GAMES = (
    "Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout",
    "ChopperCommand", "CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero",
    "Jamesbond", "Kangaroo", "Krull", "KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert",
    "RoadRunner", "Seaquest", "UpNDown",
)  # fmt: skip

_GAMES_BY_NORMALIZED_NAME = {game.lower(): game for game in ATARI_GAMES}
_GAME_ID_AFFIXES = re.compile(r"^ale/|(-ram)?(noframeskip|deterministic)?-v\d$|[\W_]")


def find_game_name(text: str) -> str | None:
    """Return the game that `ms_pacman`, `Ms. Pac-Man` or `ALE/MsPacman-v5` names, or None."""
    return _GAMES_BY_NORMALIZED_NAME.get(_normalize_game_name(text))


def parse_game_name(text: str) -> str:
    """Like `find_game_name`, but raise `ValueError` for an unknown game."""
    if game := find_game_name(text):
        return game
    hint = suggest_closest(_normalize_game_name(text)[:60], ATARI_GAMES)
    raise ValueError(f"{text[:60]!r} is not one of the 26 Atari 100K games. {hint}")


def _normalize_game_name(text: str) -> str:
    return _GAME_ID_AFFIXES.sub("", text.strip().lower())


class AtariSettings(TaggedTable, frozen=True, tag="atari"):
    """An Atari 2600 game under the 100K protocol."""

    game: Annotated[
        str, Meta(description="One of the 26 games: `MsPacman`, `ms_pacman` or `ALE/MsPacman-v5`.")
    ] = "MsPacman"
    sticky: Annotated[
        float,
        Meta(ge=0, lt=1, description="Sticky actions: the repeat probability per frame."),
    ] = 0.0
    lost_life_ends: Annotated[
        bool, Meta(description="Episodic life: a lost life is terminal in training.")
    ] = True
    noops: Annotated[
        int, Meta(ge=0, le=100, description="Maximum no-op starts of a training game.")
    ] = 30
    time_limit: Annotated[
        int, Meta(ge=1, le=108_000, description="Steps after which a game is truncated.")
    ] = 27_000

    def __post_init__(self) -> None:
        try:
            force_setattr(self, "game", parse_game_name(self.game))
        except ValueError as error:
            raise ValueError(f"env.game: {error}") from None


DEFAULT_TIME_LIMIT = 100_000
ObservationMode = Literal["auto", "image", "vector", "legacy"]


class GymSettings(TaggedTable, frozen=True, tag="gym"):
    """Any Gymnasium environment. The built-in agents need Discrete actions."""

    id: Annotated[str, Meta(min_length=1, description="Its registered id.")] = "CartPole-v1"
    time_limit: Annotated[
        int,
        Meta(
            ge=0,
            description="Steps after which an episode is truncated; 0 for the environment's own "
            f"limit, or {DEFAULT_TIME_LIMIT:,} if it declares none.",
        ),
    ] = 0
    kwargs: Annotated[
        dict[str, Any], Meta(description="An argument of `gymnasium.make`, such as the map's size.")
    ] = msgspec.field(default_factory=dict)
    wrappers: Annotated[
        tuple[str, ...],
        Meta(description="Wrappers, innermost first: `module:Class` or `module:Class(4, a=1)`."),
    ] = ()
    observation: Annotated[
        ObservationMode,
        Meta(
            description="Which arrays are images: `auto` from 32 pixels, `image` from 16, `vector` "
            "none, `legacy` as in version 0.2."
        ),
    ] = "auto"
    normalize: Annotated[
        bool, Meta(description="Normalize vector observations by running statistics.")
    ] = True

    def __post_init__(self) -> None:
        # One order and one spelling, so that equal experiments have equal settings.
        force_setattr(self, "kwargs", msgspec.json.decode(self._encode_kwargs()))
        force_setattr(self, "wrappers", tuple(str(parse_wrapper(text)) for text in self.wrappers))

    def __hash__(self) -> int:
        return hash((self.id, self.wrappers, self._encode_kwargs()))

    def _encode_kwargs(self) -> bytes:
        return msgspec.json.encode(self.kwargs, order="deterministic")


class WrapperCall(NamedTuple):
    """An item of `env.wrappers`. The arguments follow the environment in the constructor's call."""

    module: str
    class_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self.module}:{self.class_name}" + f"({', '.join(arguments)})" * bool(arguments)


def parse_wrapper(text: str) -> WrapperCall:
    """Parse `module:Class(literal, name=literal)` without evaluating it, or raise `ValueError`."""
    match = re.fullmatch(r"([\w.]+):(\w+)(\(.*\))?", text.strip())
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
        call = ast.parse(f"_{match[3] or '()'}", mode="eval").body if match else None
        if match and isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            kwargs = {item.arg or "": ast.literal_eval(item.value) for item in call.keywords}
            return WrapperCall(match[1], match[2], tuple(map(ast.literal_eval, call.args)), kwargs)
    raise ValueError(
        f"env.wrappers cannot contain {text[:80]!r}. Write module:Class, with any arguments as "
        'Python literals, such as ["gymnasium.wrappers:FrameStackObservation(4)"].'
    )
