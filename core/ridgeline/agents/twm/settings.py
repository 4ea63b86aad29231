"""Settings of TWM. The defaults are the published configuration.

`CloningSettings` and `NoiseSettings` configure the additions of Tatsumatsu et al.
"""

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta, structs

from ridgeline.agents.twm.estimates import ModelSize
from ridgeline.agents.twm.lean.estimates import estimate_lean_resources
from ridgeline.agents.twm.lean.settings import (
    FRAME_SIZE,
    STACK_SIZE,
    LeanSettings,
    check_lean_settings,
)
from ridgeline.settings.base import (
    AgentSettings,
    DatasetRequest,
    ResourceEstimate,
    Table,
    TaggedTable,
)

Width = Annotated[int, Meta(ge=1, le=8192)]


class LatentSettings(Table, frozen=True):
    """The state z: a set of categorical variables."""

    variables: Annotated[int, Meta(ge=1, le=256, description="Categorical variables in z.")] = 32
    classes: Annotated[int, Meta(ge=2, le=256, description="Classes of each variable.")] = 32
    mix: Annotated[
        float, Meta(ge=0, lt=1, description="Weight of the uniform distribution in each (unimix).")
    ] = 0.0

    @property
    def size(self) -> int:
        return self.variables * self.classes


class ObservationSettings(Table, frozen=True):
    """Preprocessing, and the autoencoder between observations and z."""

    size: Annotated[int, Meta(ge=8, le=256, description="Side of a frame in pixels.")] = 64
    # In grey, the path's lane is about as bright as the ground below it.
    grey: Annotated[
        bool, Meta(description="Greyscale frames instead of colour.", extra={"path": False})
    ] = True
    stack: Annotated[int, Meta(ge=1, le=16, description="Frames in one observation.")] = 4
    standardise: Annotated[
        bool, Meta(description="Subtract the mean frame and divide by the standard deviation.")
    ] = False
    patches: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=256)], ...],
        Meta(
            max_length=6,
            description="Sides of non-overlapping patches, layer by layer, which are much cheaper "
            "than the published convolutions; empty for those.",
        ),
    ] = ()
    channels: Annotated[
        tuple[Width, ...],
        Meta(min_length=1, max_length=6, description="Channels of each layer of the encoder."),
    ] = (48, 96, 192, 384)
    hidden: Annotated[
        tuple[Width, ...], Meta(max_length=8, description="Dense layers that end the encoder.")
    ] = (512, 512)
    decoder_weight: Annotated[
        float, Meta(ge=0, description="Weight of the reconstruction loss.")
    ] = 1.0
    entropy_weight: Annotated[
        float, Meta(ge=0, description="Weight of the penalty on a low entropy of z.")
    ] = 5.0
    entropy_threshold: Annotated[
        float, Meta(ge=0, le=1, description="Normalized entropy above which that penalty is 0.")
    ] = 0.1
    consistency_weight: Annotated[
        float, Meta(ge=0, description="Weight of the consistency loss against the predicted z.")
    ] = 0.01
    feedback: Annotated[
        float, Meta(ge=0, description="Scale of the dynamics' gradient into the encoder.")
    ] = 0.0
    lr_scale: Annotated[float, Meta(ge=0, le=1000, description="Multiple of `agent.lr`.")] = 1.0
    clip: Annotated[float, Meta(gt=0, description="Maximum gradient norm.")] = 100.0

    def __post_init__(self) -> None:
        if len(self.channels) != (layer_count := len(self.patches) or 4):
            raise ValueError(
                f"agent.observation.channels needs one number for each layer: {layer_count} in all."
            )
        if not self.patches and self.size != 64:
            raise ValueError(
                "The published convolutions take frames of 64 pixels. Set "
                "agent.observation.size to 64, or set agent.observation.patches."
            )
        if self.size % math.prod(self.patches):
            raise ValueError(
                f"Frames of {self.size} pixels do not divide into these patches. Make "
                "agent.observation.size a multiple of the product of agent.observation.patches."
            )


class DynamicsSettings(Table, frozen=True):
    """The Transformer-XL that predicts the next z, the reward and the discount."""

    tokens: Annotated[
        Literal["separate", "fused"],
        Meta(description="A token each for z, action and reward, or one for z and action."),
    ] = "separate"
    layers: Annotated[int, Meta(ge=1, le=64, description="Transformer layers.")] = 10
    width: Annotated[int, Meta(ge=2, le=4096, description="Size of a token.")] = 256
    heads: Annotated[int, Meta(ge=1, le=64, description="Attention heads.")] = 4
    feedforward: Annotated[
        int, Meta(ge=1, le=16384, description="Hidden size of each feed-forward block.")
    ] = 1024
    memory: Annotated[int, Meta(ge=0, le=256, description="Attention span in earlier steps.")] = 16
    dropout: Annotated[float, Meta(ge=0, lt=1, description="Dropout probability.")] = 0.1
    latent_hidden: Annotated[
        tuple[Width, ...], Meta(max_length=8, description="Hidden layers of the next z's head.")
    ] = (512, 512, 512, 512)
    scalar_hidden: Annotated[
        tuple[Width, ...],
        Meta(max_length=8, description="Hidden layers of the reward and the discount head."),
    ] = (256, 256, 256, 256)
    latent_weight: Annotated[float, Meta(ge=0, description="Weight of the next z's loss.")] = 1.0
    reward_weight: Annotated[float, Meta(ge=0, description="Weight of the reward loss.")] = 10.0
    discount_weight: Annotated[float, Meta(ge=0, description="Weight of the discount loss.")] = 50.0
    lr_scale: Annotated[float, Meta(ge=0, le=1000, description="Multiple of `agent.lr`.")] = 1.0
    clip: Annotated[float, Meta(gt=0, description="Maximum gradient norm.")] = 100.0

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise ValueError(
                "agent.dynamics.width must be even, and a multiple of agent.dynamics.heads."
            )


class ImaginationSettings(Table, frozen=True):
    """The trajectories that the actor and the critic learn from."""

    batch: Annotated[int, Meta(ge=1, le=16384, description="Trajectories per update.")] = 400
    horizon: Annotated[int, Meta(ge=1, le=256, description="Steps of each trajectory.")] = 15
    restart_below: Annotated[
        float,
        Meta(ge=0, lt=1, description="Cumulative discount below which a trajectory restarts."),
    ] = 0.1
    restarts: Annotated[
        int, Meta(ge=1, le=16384, description="Real observations drawn per update to restart from.")
    ] = 400


class ActorSettings(Table, frozen=True):
    """The policy."""

    reads: Annotated[
        Literal["latent", "pixels"],
        Meta(
            description="Its input: z, or the frames themselves, which imagination has to decode."
        ),
    ] = "latent"
    hidden: Annotated[
        tuple[Width, ...], Meta(min_length=1, max_length=8, description="Hidden layers.")
    ] = (512, 512, 512, 512)
    output_gain: Annotated[
        float, Meta(ge=0, le=10, description="Initialization gain of the output layer.")
    ] = 1.0
    entropy_weight: Annotated[
        float, Meta(ge=0, description="Weight of the penalty on a low entropy.")
    ] = 0.01
    entropy_threshold: Annotated[
        float,
        Meta(ge=0, le=1, description="Normalized entropy above which that penalty is 0."),
    ] = 0.1
    scale_advantages: Annotated[bool, Meta(description="Normalize each batch's advantages.")] = (
        False
    )
    least_deviation: Annotated[
        float, Meta(gt=0, description="Minimum standard deviation in that normalization.")
    ] = 0.01
    lr_scale: Annotated[float, Meta(ge=0, le=1000, description="Multiple of `agent.lr`.")] = 1.0
    clip: Annotated[float, Meta(gt=0, description="Maximum gradient norm.")] = 1.0


class CriticSettings(Table, frozen=True):
    """The value function, which reads z."""

    hidden: Annotated[tuple[Width, ...], Meta(max_length=8, description="Hidden layers.")] = (
        512, 512, 512, 512,
    )  # fmt: skip
    output_gain: Annotated[
        float, Meta(ge=0, le=10, description="Initialization gain of the output layer.")
    ] = 1.0
    trace: Annotated[float, Meta(ge=0, le=1, description="Lambda of the lambda-returns.")] = 0.95
    lr_scale: Annotated[float, Meta(ge=0, le=1000, description="Multiple of `agent.lr`.")] = 0.1
    clip: Annotated[float, Meta(gt=0, description="Maximum gradient norm.")] = 1.0


class CloningSettings(Table, frozen=True):
    """Behaviour cloning before the first environment step, and regularization toward the clone."""

    enabled: Annotated[bool, Meta(description="Start from demonstrations.")] = False
    only: Annotated[bool, Meta(description="Evaluate the clone and take no training steps.")] = (
        False
    )
    dataset: Annotated[
        str, Meta(description="The dataset's name; empty to record one from the teacher.")
    ] = ""
    allow_mismatch: Annotated[
        bool,
        Meta(description="Accept a dataset whose frames differ from the environment's."),
    ] = False
    teacher: Annotated[
        str, Meta(description="A finished run or a teacher file; empty for the shipped teacher.")
    ] = ""
    frames: Annotated[
        int,
        Meta(
            ge=1,
            le=10_000_000,
            description="Frames to record from the teacher.",
            extra={"path": 50_000},
        ),
    ] = 700_000
    fit_frames: Annotated[
        int, Meta(ge=1, le=10_000_000, description="Maximum frames in the training split.")
    ] = 500_000
    held_out_frames: Annotated[
        int,
        Meta(ge=1, le=1_000_000, description="Maximum frames in the validation split."),
    ] = 10_000
    pretrain: Annotated[
        int,
        Meta(
            ge=0,
            le=10**12,
            description="Samples of demonstrations that the autoencoder learns from before "
            "cloning; with 0 it never reconstructs any.",
            extra={"path": 100_000},
        ),
    ] = 2_000_000
    samples: Annotated[
        int,
        Meta(
            ge=0,
            le=10**12,
            description="Samples to clone on; 0 trains only the autoencoder.",
            extra={"path": 500_000},
        ),
    ] = 5_000_000
    batch: Annotated[int, Meta(ge=1, le=16384, description="Frames per cloning update.")] = 256
    reconstructed: Annotated[
        float, Meta(gt=0, le=1, description="Fraction of those that also train the decoder.")
    ] = 1.0
    latent: Annotated[
        Literal["sample", "mode"], Meta(description="Clone on a sample of z, or on its mode.")
    ] = "sample"
    objective: Annotated[
        Literal["imitation", "advantage"],
        Meta(description="Plain cloning, or offline RL that weighs actions by their advantage."),
    ] = "imitation"
    beta: Annotated[
        float, Meta(ge=0, le=10, description="With `advantage`: 0 weighs all actions the same.")
    ] = 1.0
    most_weight: Annotated[
        float, Meta(ge=1, description="With `advantage`: the maximum weight of an action.")
    ] = 20.0
    patience: Annotated[
        int,
        Meta(ge=1, le=20, description="Early stopping: validations, of 20, without a lower loss."),
    ] = 5
    anneal: Annotated[
        bool, Meta(description="Anneal the learning rate linearly to 0 during cloning.")
    ] = True
    shaping: Annotated[
        float,
        Meta(ge=0, description="Scale of the cloning losses' gradient into the encoder."),
    ] = 20.0
    temperature: Annotated[
        float,
        Meta(ge=0.01, le=10, description="Softmax temperature of the finished clone."),
    ] = 1.0
    rehearsal_weight: Annotated[
        float, Meta(ge=0, description="Weight of the cloning loss once TWM is learning.")
    ] = 0.5
    rehearsal_batch: Annotated[
        int, Meta(ge=1, le=16384, description="Demonstration frames in each update of TWM.")
    ] = 256
    pull_weight: Annotated[
        float,
        Meta(ge=0, description="Weight of the KL divergence from the frozen clone on replay."),
    ] = 0.5
    pull: Annotated[
        Literal["forward", "reverse"],
        Meta(description="Its direction. In reverse, the actor may drop actions of the clone's."),
    ] = "forward"
    later_entropy_scale: Annotated[
        float, Meta(ge=0, le=1, description="Scale of the actor's entropy weight after cloning.")
    ] = 1.0
    later_lr_scale: Annotated[
        float,
        Meta(
            ge=0, le=1, description="Scales the autoencoder's and the actor's rate after cloning."
        ),
    ] = 0.25
    replayed: Annotated[
        int,
        Meta(ge=0, le=500_000, description="Demonstration steps that replay begins with."),
    ] = 0
    freeze: Annotated[bool, Meta(description="Freeze the autoencoder after cloning.")] = False
    warmup: Annotated[
        int, Meta(ge=0, description="Updates in which the critic learns and the actor ignores it.")
    ] = 2000

    @property
    def trains_actor(self) -> bool:
        """Whether the run has a behaviour cloning phase."""
        return self.enabled and self.samples > 0

    @property
    def freezes_autoencoder(self) -> bool:
        return self.trains_actor and self.freeze

    def __post_init__(self) -> None:
        if self.only and not self.trains_actor:
            raise ValueError(
                "agent.cloning.only needs a clone. Set agent.cloning.enabled to true and "
                "agent.cloning.samples above 0."
            )
        if self.trains_actor and not self.pretrain and not self.shaping:
            raise ValueError(
                "Nothing would train the clone's encoder. Set agent.cloning.pretrain or "
                "agent.cloning.shaping above 0."
            )


class NoiseSettings(Table, frozen=True):
    """Exploration along the principal components of the actor's first layer."""

    enabled: Annotated[bool, Meta(description="Add the noise while collecting.")] = False
    along: Annotated[
        Literal["principal", "random", "epsilon"],
        Meta(description="Principal components, or a control: any direction, or epsilon-greedy."),
    ] = "principal"
    where: Annotated[
        Literal["after", "before"],
        Meta(description="Whether the PCA and the noise come after the layer's SiLU, or before."),
    ] = "after"
    prefill: Annotated[bool, Meta(description="Add it during the prefill too.")] = False
    frames: Annotated[
        int, Meta(ge=2, le=1_000_000, description="Demonstration frames that the PCA is fitted on.")
    ] = 10_000
    first: Annotated[int, Meta(ge=1, le=8192, description="First component to choose from.")] = 1
    components: Annotated[
        int, Meta(ge=1, le=8192, description="Last component to choose from.")
    ] = 50
    hold: Annotated[
        int, Meta(ge=1, description="Steps for which one direction and strength last.")
    ] = 16
    refit: Annotated[int, Meta(ge=1, description="Steps between fits of the PCA.")] = 1000
    change: Annotated[
        float,
        Meta(ge=0, le=1, description="Target total variation distance, which sets the strength."),
    ] = 0.2
    scale: Annotated[
        float,
        Meta(
            ge=0,
            le=10_000,
            description="Limit of the strength, in standard deviations. With a `change` of 1, the "
            "strength itself.",
        ),
    ] = 200.0


class ShareSettings(Table, frozen=True):
    """How `agent.pretrain` is spent."""

    observation: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of pretraining for the autoencoder.")
    ] = 0.6
    dynamics: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of pretraining for the dynamics.")
    ] = 0.3
    behaviour: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of pretraining for the actor and the critic.")
    ] = 0.1


class ReplaySettings(Table, frozen=True):
    """The real steps that the world model learns from."""

    capacity: Annotated[int, Meta(ge=1, le=10_000_000, description="Capacity in steps.")] = 100_000
    temperature: Annotated[
        float, Meta(gt=0, description="Of balanced sampling; lower favours new steps more.")
    ] = 20.0
    batch: Annotated[int, Meta(ge=1, le=4096, description="Sequences per update.")] = 100
    length: Annotated[int, Meta(ge=1, le=256, description="Steps of each sequence.")] = 16


class TWMSettings(AgentSettings, frozen=True, tag="twm"):
    """The transformer world model (Robine et al. 2023)."""

    action_spaces: ClassVar[tuple[str, ...]] = ("Discrete",)
    requires_images: ClassVar[bool] = True
    standard_names: ClassVar[Mapping[str, str]] = {
        "agent.epsilon": "adam_eps adam_epsilon opt.eps",
        "agent.updates_per_step": "train_ratio training_ratio replay_ratio gradient_steps",
        "agent.replay.capacity": "buffer_size replay_size replay.size",
        "agent.replay.batch": "batch_size batch_size_b",
        "agent.replay.length": "batch_length batch_length_t sequence_length",
        "agent.observation.size": "screen_size image_size",
        "agent.observation.grey": "gray grayscale grayscale_obs",
        "agent.observation.stack": "n_stack frame_stack framestack stack_size",
        "agent.latent.variables": "stoch dyn_stoch",
        "agent.latent.classes": "dyn_discrete",
        "agent.latent.mix": "unimix unimix_ratio",
        "agent.imagination.horizon": "imag_length imag_horizon horizon_h",
        "agent.actor.entropy_weight": "actent ent_coef entropy_coef entropy_coeff entropy_scale",
        "agent.actor.lr_scale": "actor_lr",
        "agent.actor.clip": "max_grad_norm grad_clip",
        "agent.critic.lr_scale": "critic_lr",
        "agent.critic.trace": "lambda lambda_ lam gae_lambda return_lambda discount_lambda",
    }
    has_published_size: ClassVar[bool] = True
    supports_steering: ClassVar[bool] = True

    prefill: Annotated[int, Meta(ge=1, description="Steps played before learning begins.")] = 5000
    pretrain: Annotated[
        int, Meta(ge=0, le=10**12, description="Samples of pretraining on those steps; 0 skips it.")
    ] = 50_000_000
    updates_per_step: Annotated[
        float, Meta(ge=0, le=1000, description="Updates for each step after the prefill.")
    ] = 25 / 19
    hold: Annotated[
        int,
        Meta(
            ge=1,
            le=64,
            description="Action repeat; the model treats those steps as one. "
            "With cloning it is 1, as it was for the teacher.",
        ),
    ] = 1
    lr: Annotated[float, Meta(gt=0, le=1, description="Adam's learning rate.")] = 1e-4
    epsilon: Annotated[float, Meta(gt=0, le=1, description="Adam's epsilon.")] = 1e-5
    weight_decay: Annotated[float, Meta(ge=0, le=1, description="Adam's L2 penalty.")] = 1e-6
    discount: Annotated[float, Meta(gt=0, lt=1, description="Discount factor (gamma).")] = 0.99
    norm: Annotated[bool, Meta(description="LayerNorm after every hidden dense layer.")] = False
    precision: Annotated[
        Literal["float32", "bfloat16", "auto"],
        Meta(description="Dtype of the networks; `auto` is bfloat16 on a CPU that supports it."),
    ] = "float32"
    fused_attention: Annotated[
        bool, Meta(description="Use PyTorch's attention kernel, which is meant for a GPU.")
    ] = False
    compile: Annotated[bool, Meta(description="Compile the update with torch.compile.")] = False
    cuda_graph: Annotated[
        bool, Meta(description="On a GPU, capture the whole update as one CUDA graph.")
    ] = False
    shares: ShareSettings = ShareSettings()
    replay: ReplaySettings = ReplaySettings()
    observation: ObservationSettings = ObservationSettings()
    latent: LatentSettings = LatentSettings()
    dynamics: DynamicsSettings = DynamicsSettings()
    imagination: ImaginationSettings = ImaginationSettings()
    actor: ActorSettings = ActorSettings()
    critic: CriticSettings = CriticSettings()
    cloning: CloningSettings = CloningSettings()
    noise: NoiseSettings = NoiseSettings()
    lean: LeanSettings = LeanSettings()

    def __post_init__(self) -> None:
        if self.cloning.enabled:
            structs.force_setattr(self, "hold", 1)
        if self.lean.enabled:
            check_lean_settings(self)
            observation = ObservationSettings(size=FRAME_SIZE, grey=False, stack=STACK_SIZE)
            structs.force_setattr(self, "observation", observation)
        if self.prefill < (
            minimum := self.hold * max(self.replay.length, self.imagination.horizon)
        ):
            raise ValueError(
                f"Learning needs a whole sequence. Set agent.prefill to {minimum} or more."
            )
        if self.replay.capacity < self.prefill + self._demonstration_rows:
            raise ValueError(
                "Replay must hold the prefill and agent.cloning.replayed. "
                "Raise agent.replay.capacity."
            )
        if self.noise.enabled and not self.cloning.enabled:
            raise ValueError(
                "agent.noise.enabled needs demonstrations. Set agent.cloning.enabled to true."
            )
        if self.noise.enabled and self.noise.first > min(
            self.noise.components,
            2 * self.lean.width if self.lean.enabled else self.actor.hidden[0],
        ):
            raise ValueError(
                "agent.noise.first leaves no component. Lower it to agent.noise.components or "
                "less, and to the size of the actor's first layer or less."
            )

    @property
    def env_count(self) -> int:
        return self.lean.envs if self.lean.enabled else 1

    @property
    def is_smaller_than_published(self) -> bool:
        """Whether any network is below the published size."""
        sizes = zip(self._get_sizes(), TWMSettings()._get_sizes(), strict=True)
        return not self.lean.enabled and any(size < published for size, published in sizes)

    def get_step_budget(self, steps: int) -> int:
        if not self.cloning.only:
            return steps
        return self.prefill if self.lean.enabled else 0  # its preprocessor needs random play

    def estimate_resources(self, steps: int, env: TaggedTable) -> ResourceEstimate:
        if self.lean.enabled:
            return estimate_lean_resources(self, steps)
        size = ModelSize(self)
        return ResourceEstimate(
            # Two checkpoints are kept while a third is written. Each has three float32 numbers
            # per parameter: the weight and Adam's two moments.
            checkpoint_bytes=3 * 3 * 4 * size.parameter_count,
            replay_bytes=self.count_replay_rows(steps) * size.frame_bytes,
            # Each parameter has a master copy, a working copy, two gradients and two moments.
            model_bytes=4 * (6 * size.parameter_count + size.activation_count),
            update_flops=size.update_flops,
            total_flops=size.count_run_flops(steps),
            cpu_preset="small",
        )

    def get_dataset_request(self) -> DatasetRequest | None:
        cloning, observation = self.cloning, self.observation
        if not cloning.enabled:
            return None
        return DatasetRequest(
            cloning.dataset,
            cloning.teacher,
            cloning.frames,
            observation.size,
            observation.grey,
            cloning.allow_mismatch,
        )

    def with_teacher(self, teacher: str) -> Self:
        return structs.replace(self, cloning=structs.replace(self.cloning, teacher=teacher))

    def count_updates(self, step: int) -> int:
        """The updates that are due after `step` environment steps."""
        updates, steps = _to_integer_ratio(self.updates_per_step)
        return max(step - self.prefill, 0) * updates // steps

    def count_replay_rows(self, steps: int) -> int:
        """The maximum size of the replay buffer in a run of `steps`."""
        return min(self.replay.capacity, self._demonstration_rows + steps)

    def has_pretrained_actor(self, start_from: str) -> bool:
        """Whether the actor is trained before the prefill, by cloning or in another run."""
        return self.cloning.trains_actor or bool(start_from)

    @property
    def _demonstration_rows(self) -> int:
        return self.cloning.replayed if self.cloning.enabled else 0

    def _get_sizes(self) -> tuple[int, ...]:
        dynamics = self.dynamics
        layers = (
            self.observation.channels, self.observation.hidden, dynamics.latent_hidden,
            dynamics.scalar_hidden, self.actor.hidden, self.critic.hidden,
        )  # fmt: skip
        transformer = (dynamics.layers, dynamics.width, dynamics.feedforward)
        return (self.latent.size, *transformer, *map(sum, layers))


@functools.cache
def _to_integer_ratio(rate: float) -> tuple[int, int]:
    """Integer arithmetic makes 25/19 give exactly 125,000 updates in 95,000 steps."""
    return Fraction(rate).limit_denominator(1_000_000).as_integer_ratio()
