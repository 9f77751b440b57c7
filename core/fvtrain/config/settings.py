"""The recipe tables that the kernel owns."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fvtrain.config.options import Options

Resume = bool | Literal["auto"]  # "auto": only if there is a checkpoint
Dtype = Literal["float32", "bfloat16"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(ge=0, le=1000)]
Samples = Annotated[int, Field(gt=0, le=2**16)]
RankCount = Annotated[int, Field(gt=0, le=2**16)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
MAX_SAMPLES_PER_STEP = 2**20
# Keys that change how a run is carried out, but not what it computes.
FREE_KEYS = (
    "checkpoint.*",
    "parallel.*",
    "roles.*.offload",
    "roles.*.offload_activations",
    "roles.*.stream",
    "roles.*.recompute_every",
    "roles.*.keep_attention",
    "roles.*.compile",
    "roles.*.keep_gathered",
    "run.threads",
    "run.device",
    "run.deterministic",
    "run.gc_every",
    "run.log_every",
    "run.micro_batch",
    "run.skip_nonfinite",
)


class RunOptions(Options):
    steps: Annotated[int, Field(gt=0, le=10**12)] = 100
    """Student updates."""
    seed: NonNegativeInt = 0
    """Seed of all random draws. A draw depends only on the seed, the step and its purpose."""
    global_batch: Samples = 1
    """Samples per update, over all ranks."""
    micro_batch: Samples | None = None
    """Samples per forward on one rank. Unset: the rank's whole share, with no accumulation."""
    critic_updates: Annotated[int, Field(ge=0, le=1000)] = 0
    """Critic updates before each student update, each on new data."""
    log_every: PositiveInt = 10
    """Steps between log entries. The first and last steps are always logged."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one, and refuses if PyTorch cannot use it."""
    deterministic: bool = False
    """On a GPU, use only deterministic kernels, so that a resume is exact. They are slower."""
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    """A rank's CPU threads. Unset: `OMP_NUM_THREADS`, or in training what the models can use."""
    skip_nonfinite: NonNegativeInt = 0
    """How many updates with a non-finite gradient may be skipped before the run stops."""
    gc_every: NonNegativeInt = 100
    """Steps between garbage collections, on all ranks at once. 0 leaves it to Python."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.global_batch * (self.critic_updates + 1) > MAX_SAMPLES_PER_STEP:
            raise ValueError(
                f"global_batch × (critic_updates + 1) may be at most {MAX_SAMPLES_PER_STEP:,}"
            )
        return self


class CheckpointOptions(Options):
    enabled: bool = True
    """False saves nothing at all."""
    every: NonNegativeInt = 0
    """Steps between resumable checkpoints. 0: only at the end or on a stop."""
    keep: NonNegativeInt = 3
    """Resumable checkpoints to keep. The newest always stays."""
    weights_every: NonNegativeInt = 0
    """Steps between weights-only saves, which are never rotated. 0: none."""
    background: bool = True
    """Write while training continues, from a copy of each rank's shards in host memory."""


class ParallelOptions(Options):
    replicate: RankCount = 1
    """Copies of the sharded model."""
    shard: RankCount | None = None
    """Data-parallel ranks per copy. Unset: world size / (replicate × sequence)."""
    sequence: RankCount = 1
    """Ranks that split one sample's tokens. Weights are sharded over shard × sequence."""
    reduce_once: bool = True
    """Reduce over the copies once for each update: less traffic, but not beside the backward."""
    timeout: Seconds = 3600
    """Seconds that a rank waits for the others in a collective."""


class PrecisionOptions(Options):
    compute: Dtype | None = None
    """Type of forward and backward. Unset: bfloat16 on a GPU that has it, else float32."""
    reduce: Dtype = "float32"
    """Type in which gradients are reduced over ranks."""
    output: Dtype = "float32"
    """Type of a model's output."""
    frozen: Literal[Dtype, "float8"] | None = None
    """Type of frozen weights. Unset: the compute type. `float8` rounds blocks' linear layers."""
    tf32: bool = True
    """Allow TF32 in float32 matrix products on a GPU."""


class GroupOptions(Options):
    lr: Rate | None = None
    """The group's peak learning rate. Unset: the role's."""
    weight_decay: Rate | None = None
    """The group's weight decay. Unset: the role's."""
    match: list[str] = []
    """Glob patterns of the parameters to put in this group. Not needed for a model's own groups."""


class RoleOptions(Options):
    lr: Rate = 1e-5
    """Peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Rate = 0.01
    """Decoupled weight decay."""
    clip: NonNegativeFloat = 10.0
    """Largest gradient norm. 0: no clipping."""
    optimizer: str = "adamw"
    """`adamw`, or a plugin that provides `optimizer.NAME`."""
    groups: dict[str, GroupOptions] = {}
    """Parameter groups, each with its own learning rate and weight decay."""
    schedule: Literal[
        "constant", "linear", "cosine", "cosine_restarts", "cosine_clamped", "polynomial"
    ] = "constant"
    """How the rate falls after the warm-up. `cosine_clamped` heads for 0, and stops at `floor`."""
    warmup: NonNegativeInt = 0
    """Warm-up length in the role's updates. Update n has (n + 1) / warmup of the peak rate."""
    schedule_updates: PositiveInt | None = None
    """Updates until the schedule ends. Unset: as many as the role can expect in this run."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Where the schedule ends, as a share of the peak rate."""
    cycles: PositiveInt = 2
    """Cycles of `cosine_restarts`."""
    power: Annotated[float, Field(gt=0)] = 2.0
    """Exponent of `polynomial`."""
    recompute_every: Annotated[int, Field(ge=0, le=1000)] = 0
    """Activation checkpointing: 1 for every block, n for every nth, 0 for none."""
    keep_attention: bool = True
    """In a checkpointed block, keep self-attention's output and recompute only the rest."""
    compile: bool = False
    """Apply `torch.compile` to each block."""
    keep_gathered: bool = False
    """Gather or cast the weights once per update, not per call, at the cost of a whole copy."""
    offload: bool = False
    """Keep weights, gradients and optimizer state on the CPU between uses."""
    stream: bool = False
    """Keep the blocks' frozen weights on the host, and copy each block over as the last runs."""
    offload_activations: bool = False
    """Keep each block's input, and any attention that it keeps, on the host until the backward."""

    @property
    def recompute_stride(self) -> int:
        """`recompute_every`, but the two savings above need every block to be checkpointed."""
        return 1 if self.stream or self.offload_activations else self.recompute_every

    @model_validator(mode="after")
    def _compilable(self) -> Self:
        if self.compile and (self.stream or self.offload_activations):
            raise ValueError("compile cannot go with stream or offload_activations")
        return self


# A role's keys that describe its model, and so matter to a frozen one too.
MODEL_KEYS = {
    *("offload", "stream", "offload_activations", "keep_gathered"),
    *("compile", "recompute_every", "keep_attention"),
}


class Settings(Options):
    run: RunOptions = RunOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    parallel: ParallelOptions = ParallelOptions()
    precision: PrecisionOptions = PrecisionOptions()
    roles: dict[str, RoleOptions] = {}
    plugins: dict[str, dict[str, object]] = {}
