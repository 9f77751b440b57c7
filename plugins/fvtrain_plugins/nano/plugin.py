"""The `nano` plugin: text and pixel codecs for the nano Wan, and its judge."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from fvtrain import Options, Random, Run, UsageError, hookimpl
from fvtrain_plugins.api import CODEC, FAMILY, IMAGE_JUDGE, JUDGE, Control
from fvtrain_plugins.nano import judge, steer, steer_judge, swerve_judge, weave_judge, world
from fvtrain_plugins.nano.image_judge import SwerveImages
from fvtrain_plugins.nano.world import Name, Scene
from fvtrain_plugins.weights.starts import Trained

TEXT_SHAPE = (2, 16)
ATTRIBUTES = {"colour": world.COLOURS, "shape": world.SHAPES, "direction": world.DIRECTIONS}
FILLERS = {"a", "an", "the", "is", "to", "moves", "moving"}
ANY_LOOK = "shape"  # leaves colour and shape open on purpose, as for an image to decide
MAX_NOTES = 3
MEASURES = {"glide": judge.measure, "swerve": swerve_judge.measure, "weave": weave_judge.measure}
SUMMARIES = {
    "glide": judge.summarise,
    "swerve": swerve_judge.summarise,
    "weave": weave_judge.summarise,
    "steer": steer_judge.summarise,
}
HEADLINES = {"weave": weave_judge.HEADLINE, "steer": steer_judge.HEADLINE}


def read_prompt(prompt: str, has_direction: bool = True) -> tuple[Scene, list[str]]:
    """Return the scene that nano draws for `prompt`, and what it could not follow.

    What the prompt leaves open is chosen by its hash, so it always gives the same scene.
    """
    words = re.findall(r"\w+", prompt.lower())
    choices, shortfalls, used = [], [], {*FILLERS, ANY_LOOK}
    for attribute, values in ATTRIBUTES.items():
        if attribute == "direction" and not has_direction:
            choices.append(0)
            continue
        value = next((word for word in words if word in values), None)
        if value is None:
            if ANY_LOOK not in words or attribute == "direction":
                shortfalls.append(f"finds no {attribute} ({', '.join(values)})")
            choices.append(Random(prompt, attribute).integer(len(values)))
        else:
            choices.append(values.index(value))
            used.add(value)
    if unknown := list(dict.fromkeys(word for word in words if word not in used)):
        shortfalls.insert(0, f"does not know the words {', '.join(unknown[:6]):.100}")
    return Scene(*choices), shortfalls


class Nano:
    """Stands in for Wan's text encoder and VAE, and judges videos. It takes any prompt."""

    kind = "model"
    provides = (CODEC, JUDGE)
    free_keys = ("allow_other_world",)
    channels, stride, text_shape, fps, negative_prompt = 12, (1, 4, 4), TEXT_SHAPE, 6.0, ""
    has_one_size = True
    prompts = tuple(scene.caption for scene in world.SCENES)

    class Options(Options):
        world: Name = "glide"
        """The kind of videos that `nano_videos` makes, and that the judge expects."""
        allow_other_world: bool = False
        """Let `--from` take a run that was trained in a different `world`."""

    def __init__(self, options: Options | None = None) -> None:
        self.world = options.world if options else "glide"
        # Few Euler steps at low noise lose texture, even with an exact denoiser.
        steps, shift = (32, 1.0) if self.world == "weave" else (16, 3.0)
        self.teacher_options = {
            "teacher_steps": steps,
            "teacher_shift": shift,
            "teacher_guidance": 1.0,
        }
        self.headline = HEADLINES.get(self.world, {})
        self.controls = steer_judge.controls if self.world == "steer" else None
        if self.world == "steer":
            self.prompts = tuple(map(steer.caption, steer.SCENES))
        self.allows_other_world = options is not None and options.allow_other_world

    @hookimpl
    def configure(self, run: Run) -> None:
        self.run, self.notes = run, 0
        self._embed = lru_cache(maxsize=4096)(self._embedding)
        if self.world == "swerve":
            run.provide(IMAGE_JUDGE, SwerveImages())

    @hookimpl
    def check(self, run: Run) -> None:
        if (family := run.find(FAMILY)) and family.latent_shape[2:] != (4, 4):
            raise UsageError(f"nano's videos have height and width {world.SIZE}")
        for control in Control.all_of(run) if self.world == "steer" else ():
            if control.name == "actions" and tuple(control.columns or ()) != steer.KEYS:
                raise UsageError(f"in nano's steer world, the actions are {', '.join(steer.KEYS)}")
        stored = run.plugins.get("stored_weights")
        if stored and run.training and not (run.resuming or self.allows_other_world):
            for path in stored.table.get("runs", ()):
                self._check_world_of(Trained.at(Path(path)))

    def _check_world_of(self, earlier: Trained) -> None:
        if "nano" not in earlier.tables:
            return
        learned = earlier.tables["nano"].get("world", "glide")
        if learned != self.world:
            raise UsageError(
                f"{earlier.path} learned the {learned} world, and this recipe films and judges "
                f"{self.world}. To stay there, pass --overlay base/{learned}. To move the model, "
                "--set plugins.nano.allow_other_world=true"
            )

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        text = torch.stack([self._embed(prompt) for prompt in prompts])
        return text.to(self.run.device, non_blocking=True)

    def _embedding(self, prompt: str) -> Tensor:
        """Two tokens, each with the whole caption in one-hot form. No text at all is zeros."""
        text = torch.zeros(TEXT_SHAPE)
        if not prompt:
            return text
        is_steered = self.world == "steer"
        scene, shortfalls = read_prompt(prompt, has_direction=not is_steered)
        if shortfalls and self.notes < MAX_NOTES:
            self.notes += 1
            more = " (and will not mention further prompts)" if self.notes == MAX_NOTES else ""
            drawn = steer.caption(scene) if is_steered else scene.caption
            self.run.note(f"nano {'; '.join(shortfalls)}: drawing '{drawn}'{more}")
        text[:, [scene.colour, 3 + scene.shape]] = 2
        text[:, 5 + scene.direction] = 0 if is_steered else 2
        text[0, 9] = text[1, 10] = 1
        return text

    def release_text_encoder(self) -> None:
        self._embed.cache_clear()

    def encode(self, videos: Tensor) -> Tensor:
        return world.encode(videos)

    def normalise(self, latents: Tensor) -> Tensor:
        return latents

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        return world.decode(latents)

    def decoder(self) -> Callable[[Tensor], Tensor]:
        return self.decode  # each frame is decoded on its own

    def fingerprint(self) -> str:
        return "nano-1"

    def measure(
        self, videos: Tensor, prompts: Sequence[str], controls: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        scenes, frames = [read_prompt(prompt)[0] for prompt in prompts], videos.shape[2]
        if self.world == "glide" and frames != world.FRAMES:
            raise UsageError(f"nano's judge takes videos of {world.FRAMES} frames, not {frames}")
        if frames < swerve_judge.FEWEST_FRAMES:
            raise UsageError(
                f"a turn takes {swerve_judge.FEWEST_FRAMES} frames, so nano's judge cannot "
                f"score {frames}"
            )
        if self.world == "steer":
            assert controls is not None
            return steer_judge.measure(videos, scenes, controls["actions"])
        return MEASURES[self.world](videos, scenes)

    def summarise(self, measures: Tensor, prompts: Sequence[str]) -> dict[str, float]:
        return SUMMARIES[self.world](measures, [read_prompt(prompt)[0] for prompt in prompts])
