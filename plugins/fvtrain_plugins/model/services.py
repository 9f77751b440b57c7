"""What the plugins of a recipe offer each other: `run.get(SAMPLER)`, `run.find(EMA)`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from fvtrain import Batch, Checkpoint, Role, Run, Service
from fvtrain.plugins.host import RunView
from fvtrain_plugins.model import flow
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.sampler import Sampler, Step
from fvtrain_plugins.model.schedule import Schedule


class SamplingOptions(Protocol):
    @property
    def shift(self) -> float: ...


class SamplerService(Protocol):
    """The student, and how it turns noise into a video. It is ready in any plugin's `configure`."""

    student: Denoiser
    sampler: Sampler
    timesteps: list[float]
    causal: Causal | None

    @property
    def options(self) -> SamplingOptions: ...

    @property
    def negative_prompt(self) -> str: ...

    @property
    def negative(self) -> Tensor:
        """That prompt encoded, [1, L, D]. Ask in `setup`, while the text encoder is loaded."""


class RolloutService(Protocol):
    """Makes the student's sample by stopping its sampler at an exit step."""

    # Each exit, as often as it is drawn: in the critic's updates, and in the student's. An exit is
    # a step of the trained schedule or, beyond the last step, stands for another schedule.
    exits: list[int]
    student_exits: list[int]
    schedules: list[Schedule]  # by exit

    @property
    def batches_critic(self) -> bool:
        """Whether a step's critic rollouts are made in one batch."""

    @property
    def reuses(self) -> bool:
        """Whether several critic updates share a rollout."""

    @property
    def history_gradient(self) -> bool:
        """Whether the student's gradient reaches earlier chunks."""

    def schedule(self, batch: Batch) -> Schedule:
        """Up to this update's exit."""

    def exit_step(self, batch: Batch) -> int: ...

    def student_exit(self, run: Run) -> int:
        """The current step's entry of `student_exits`."""


class Noising(NamedTuple):
    """How one micro-batch is noised before it is scored."""

    noise: Tensor
    timesteps: Tensor
    routing_timestep: float  # one of them, which chooses the expert

    def applied(self, clean: Tensor) -> Tensor:
        return flow.add_noise(clean, self.noise, self.timesteps)


class DmdService(Protocol):
    """DMD, for a loss that shares its noise and its passes."""

    def score_timestep(self, share: float) -> float:
        """The timestep below which that share of its draws falls."""

    def noising(self, batch: Batch) -> Noising: ...

    def keep_hidden_states(self, denoiser: Denoiser, layers: Sequence[int]) -> None:
        """In `configure`: ask for those blocks' outputs from the critic's or teacher's passes."""

    def hidden_states(self, batch: Batch) -> list[Tensor] | None:
        """Those for the noised sample, with gradient. None if this update has no such pass."""


class PredictorService(Protocol):
    trains_full: bool
    first_exit: int

    @property
    def depth(self) -> int:
        """How many of Full's blocks it copies."""

    def predict(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        """As `Predictor`."""


class EmaService(Protocol):
    """Moving averages of the weights of roles that learn."""

    @property
    def decay(self) -> float: ...

    def model_of(self, denoiser: Denoiser) -> Denoiser:
        """A frozen denoiser whose weights are the average. Ask for it in `configure`."""

    def started(self) -> list[Role]: ...

    def applied(self, run: Run) -> AbstractContextManager[None]:
        """The roles whose average has started use it themselves for a while, with no gradient."""

    def held_for(self, role: Role) -> list[Tensor]:
        """All that is kept in memory for `role`'s average."""


class Judge(Protocol):
    """It gets all the videos at once, mapped from a temporary file."""

    @property
    def prompts(self) -> Sequence[str]: ...

    def score(self, videos: Tensor, prompts: Sequence[str]) -> dict[str, float]: ...


@runtime_checkable
class MeasuringJudge(Protocol):
    """It gets a batch at a time."""

    @property
    def prompts(self) -> Sequence[str]: ...

    def measure(self, videos: Tensor, prompts: Sequence[str]) -> Tensor:
        """A row of numbers for each video."""

    def summarise(self, measures: Tensor, prompts: Sequence[str]) -> dict[str, float]: ...


@runtime_checkable
class ImageJudge(Protocol):
    """A `MeasuringJudge` for a recipe whose videos start from an image."""

    @property
    def prompts(self) -> Sequence[str]: ...

    def image(self, number: int) -> Tensor:
        """[3, H, W] in [-1, 1]: one of endlessly many."""

    def measure(self, videos: Tensor, prompts: Sequence[str], images: Tensor) -> Tensor: ...

    def summarise(self, measures: Tensor, prompts: Sequence[str]) -> dict[str, float]: ...


class FrameFeatures(Protocol):
    """A network that describes frames. Its plugin is of the kind `model`, so `eval` keeps it."""

    def fingerprint(self) -> str:
        """Changes whenever its features would, as cached ones are found by it."""

    def of_frames(self, frames: Tensor) -> Tensor:
        """[N, width], for frames [N, 3, H, W] in [-1, 1] on the run's device."""


class PromptFeatures(FrameFeatures, Protocol):
    """One whose features of a frame and of its prompt point the same way."""

    def of_prompts(self, prompts: Sequence[str]) -> Tensor:
        """[N, width]."""


SAMPLER = Service[SamplerService]("sampler")
ROLLOUT = Service[RolloutService]("rollout")
DMD = Service[DmdService]("dmd")
STREAMS = Service[object]("streams")  # the plugin whose rollouts go on from update to update
PREDICTOR = Service[PredictorService]("predictor")
EMA = Service[EmaService]("ema")
JUDGE = Service[Judge | MeasuringJudge]("judge")
IMAGE_JUDGE = Service[ImageJudge]("image_judge")
FRAME_FEATURES = Service[FrameFeatures]("frame_features")  # in place of DINOv2
PROMPT_FEATURES = Service[PromptFeatures]("prompt_features")  # in place of SigLIP
CHECKPOINT = Service[Checkpoint]("checkpoint")  # in a run that samples from one


def sampler_of(run: RunView) -> SamplerService:
    return run.get(SAMPLER)


def negative_for(run: RunView, guidance: flow.Guidance) -> Tensor | None:
    """The encoded negative prompt, or None if `guidance` is 1 and so needs none."""
    return sampler_of(run).negative if guidance != 1 else None
