"""The `scores` plugin: any model's videos, scored by the features of pretrained networks."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fvtrain import Download, Location, Run, Service, UsageError, hookimpl
from fvtrain.errors import listed
from fvtrain_plugins.api import (
    FRAME_FEATURES,
    PROMPT_FEATURES,
    SAMPLER,
    Denoiser,
    family_of,
    require_of_codec,
    sampler_of,
    teacher_of,
)
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.listings import list_items
from fvtrain_plugins.evaluation import feature_scores
from fvtrain_plugins.evaluation.cache import Cache
from fvtrain_plugins.evaluation.estimates import Bootstrap
from fvtrain_plugins.evaluation.features import Dino, Siglip
from fvtrain_plugins.evaluation.measuring import Measured, Measurer
from fvtrain_plugins.evaluation.references import References
from fvtrain_plugins.evaluation.sample_set import SampleSet
from fvtrain_plugins.evaluation.score_rows import END
from fvtrain_plugins.evaluation.teacher import GivenTeacherOptions, TeacherOptions, teacher_sampler
from fvtrain_plugins.protocols.data import require_text_and_images_alone

TABLE = ("plugins", "scores")
MAX_VIDEOS = 20_000  # in a set. The kernel distance takes every pair
SCORES = Service["Scores"]("scores")


class Scores:
    """Scores videos against the teacher's or real clips, in `eval` and in validation."""

    kind = "observer"
    provides = (SCORES,)
    needs = (SAMPLER,)

    class Options(GivenTeacherOptions):
        clips: Path | None = None
        """Compare with these clips, in any form that `preprocess` reads. Unset: the teacher's."""
        max_left_out: Annotated[float, Field(ge=0, le=1)] = 0.25
        """The largest share of the captioned `clips` that may be unusable."""
        dino: Location = Location("facebook/dinov2-small")
        """A DINOv2, as a folder or a Hub id."""
        dino_size: Annotated[int, Field(gt=0, le=2048)] = 224
        """The shorter side, in pixels, at which it sees frames."""
        siglip: Location | Literal[False] = Location("google/siglip-base-patch16-224")
        """A SigLIP, as a folder or a Hub id. False leaves out the prompt match."""
        frames: Annotated[int, Field(ge=2, le=256)] = 8
        """How many frames of each video are looked at, evenly spaced."""
        cache: Path | None = None
        """The folder for reference features. Unset: `fvtrain/` in Hugging Face's assets cache."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.clips: list[Item] = []
        self.left_out: dict[str, str] = {}  # of `clips`, by name: why it cannot be used
        self._references: list[Measured] = []

    @hookimpl
    def configure(self, run: Run) -> None:
        self.run, options = run, self.options
        self._own: list[Dino | Siglip] = []
        appearance, language = run.find(FRAME_FEATURES), run.find(PROMPT_FEATURES)
        if appearance is None:
            self._own.append(appearance := Dino(run, options.dino, options.dino_size))
        if language is None and options.siglip:
            self._own.append(language := Siglip(run, options.siglip))
        self.measurer = Measurer(appearance, language, options.frames, run.device)
        # An observer must not add a model to training, whose memory is planned without it.
        if options.clips is None and not run.training:
            teacher_of(run)

    @hookimpl
    def downloads(self) -> list[Download]:
        return [download for each in self._own if (download := each.pretrained.download())]

    @hookimpl
    def check(self, run: Run) -> None:
        require_text_and_images_alone(run, "plugins.scores")
        require_of_codec(run, "plugins.scores", "encode_text", "decode", "fingerprint")
        self.downloads()  # refuses a folder that is not there
        if family_of(run).latent_shape[1] < 2:
            raise run.recipe.error(TABLE, "needs videos of more than one frame")
        if self.options.clips:
            self._list_clips(run, self.options.clips)
        elif Denoiser.find(run, "teacher") is None:
            raise run.recipe.error(
                TABLE, "this recipe has no teacher to compare with; give `clips`"
            )
        elif (guidance := self.options.teacher_guidance) is not None:
            teacher_of(run).check_guidance(guidance, (*TABLE, "teacher_guidance"))
        replaced = {FRAME_FEATURES: ("dino", "dino_size"), PROMPT_FEATURES: ("siglip",)}
        for service, keys in replaced.items():
            if service in run.services:
                self._refuse_given(run, keys, f"a plugin provides '{service}'")

    def _list_clips(self, run: Run, path: Path) -> None:
        self._refuse_given(run, tuple(TeacherOptions.model_fields), "the reference is `clips`")
        self.clips = list_items(path, text_only=False)
        if not any(clip.video for clip in self.clips):
            raise run.recipe.error((*TABLE, "clips"), f"{path} names no clips")
        if len(self.clips) > MAX_VIDEOS:
            raise run.recipe.error((*TABLE, "clips"), f"may be at most {MAX_VIDEOS:,}")

    def _refuse_given(self, run: Run, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if (*TABLE, key) in run.recipe.overridden():
                raise run.recipe.error((*TABLE, key), f"has no effect, as {reason}")
            run.note_unused((*TABLE, key), reason)

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        self.measurer.fingerprint()  # loads the networks, so that a fault shows now
        if self.options.clips:
            return
        self.solver = teacher_sampler(run, self.options.for_teacher(run))
        self.solver.denoiser.load()
        if self.solver.guidance != 1:
            _ = sampler_of(run).negative  # while the text encoder is loaded

    def check_size(self, prompts: Sequence[Hashable], videos: int) -> None:
        """With another image, a prompt counts as another."""
        if len(set(prompts)) < max(len(prompts), 2):
            raise UsageError("scores need two or more prompts, and no prompt twice")
        if videos < 2 * len(prompts):
            raise UsageError(f"diversity needs two samples per prompt: at least {2 * len(prompts)}")
        if videos > MAX_VIDEOS:
            raise UsageError(f"scores take at most {MAX_VIDEOS:,} videos, not {videos:,}")

    def prepare(self, samples: SampleSet) -> None:
        """Measure the reference for `samples`, unless that is done. Call it on all ranks."""
        if self._references:
            return
        asked, captions = {"", *samples.prompts}, dict.fromkeys(clip.caption for clip in self.clips)
        self._prompts = [*samples.prompts, *(each for each in captions if each not in asked)]
        cache = Cache(self.run, self.options.cache or _usual_cache())
        references = References(self.run, self.measurer, cache)
        if self.options.clips:
            measured, self.left_out = references.of_clips(self.clips, self._prompts)
            self._check_clips(measured)
            self._references = [measured]
        else:
            sets = [samples.with_other_seeds(name) for name in ("teacher", "floor")]
            self._references = references.of_teacher(self.solver, sets)

    def _check_clips(self, measured: Measured) -> None:
        reasons = listed((f"{name}: {reason}" for name, reason in self.left_out.items()), 5)
        problem = f"{len(self.left_out)} clips are left out, such as {reasons}"
        if any(len(measured.prompts[first::2].unique()) < 2 for first in (0, 1)):
            needed = "scores need four or more usable clips with different captions"
            raise UsageError(f"{needed}; {problem}" if self.left_out else needed)
        captioned = sum(bool(clip.caption) for clip in self.clips)
        share = (captioned - len(measured.prompts)) / captioned
        if share > self.options.max_left_out and not self.run.resuming:
            raise UsageError(
                f"{problem}. Without {share:.0%} of them, the reference is another set: mend "
                "them, or raise plugins.scores.max_left_out"
            )
        if self.left_out:
            self.run.note(f"warning: {problem}")

    def score(self, made: Mapping[str, Measured], against: str) -> dict[str, dict[str, float]]:
        """Those of each set in `made`, then the reference's against itself. Call it on all ranks.

        Paired distances are to the set `against`, if there is one of that name. The ends of long
        videos are paired with its ends.
        """
        return self.run.ranks.on_main(lambda: self._scores(made, against))

    def _scores(self, made: Mapping[str, Measured], against: str) -> dict[str, dict[str, float]]:
        bootstrap = Bootstrap(len(self._prompts), self.run.device)
        reference, *again = self._references
        texts, rows = self.measurer.of_prompts(self._prompts), {}
        for name, videos in made.items():
            with self.run.region("score"):
                rows[name] = feature_scores.distances(bootstrap, videos, reference)
            twins = against + END if name.endswith(END) else against
            if twins in made:
                paired = feature_scores.paired_distance(bootstrap, videos, made[twins])
                rows[name]["paired_distance"] = paired
            rows[name] |= feature_scores.own_scores(bootstrap, videos, texts)
        if again:
            floor = feature_scores.distances(bootstrap, again[0], reference)
        else:
            floor = feature_scores.distances_between_halves(bootstrap, reference)
        own = feature_scores.own_scores(bootstrap, reference, texts)
        rows["clips" if self.options.clips else "teacher"] = floor | own
        return {name: feature_scores.flat(row) for name, row in rows.items()}


def _usual_cache() -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "fvtrain", "reference_features")
