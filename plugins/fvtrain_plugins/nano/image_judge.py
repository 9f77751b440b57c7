"""Scores how well videos of the swerve world keep the image that they were to start from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.nano import swerve, swerve_judge, world
from fvtrain_plugins.nano.fitting import COLOUR_SHARE
from fvtrain_plugins.nano.world import Scene

NEAR = 1.0  # pixels


def drawn(random: Random) -> Tensor:
    """[3, 16, 16] in [-1, 1]: a shape of any colour, anywhere."""
    scene = world.SCENES[random.at("look").integer(len(world.SCENES))]
    start = torch.tensor([[random.at(axis).uniform() for axis in ("row", "column")]])
    return swerve.film([scene], start, torch.zeros(1, 1), frames=1)[0, :, 0]


class SwerveImages:
    """Its prompts say only the direction, so all else has to come from the image.

    The first frame is given, and would pass whatever the model does. So `start` and `colour`
    look only at the frames after it.
    """

    prompts = tuple(f"a shape moving {direction}" for direction in world.DIRECTIONS)

    def image(self, number: int) -> Tensor:
        return drawn(Random("judged image", number))

    def measure(self, videos: Tensor, prompts: Sequence[str], images: Tensor) -> Tensor:
        """[B, 7]: kept, start and colour, and then what the judge of text gives."""
        scenes = [
            _scene_in(image, self.prompts.index(prompt))
            for image, prompt in zip(images, prompts, strict=True)
        ]
        centres = swerve_judge.templates().fit(images[:, :, None], scenes).centres[:, 0]
        made = videos[:, :, 1:].float()
        second = swerve_judge.templates().fit(made[:, :, :1], scenes).centres[:, 0]
        # One move back from the first frame that was made. The side of that move is free.
        heading = world.HEADINGS[[scene.direction for scene in scenes]]
        misses = [
            swerve.shortest(second - swerve.SPEED * (heading + side * heading.flip(1)) - centres)
            for side in (-1, 1)
        ]
        starts_there = torch.stack(misses).norm(dim=2).amin(0) <= NEAR
        energy = (made + 1).square().sum((3, 4))
        own = energy[torch.arange(len(scenes)), [scene.colour for scene in scenes]]
        has_its_colour = (own > COLOUR_SHARE * energy.sum(1)).all(1)
        kept = torch.stack([starts_there & has_its_colour, starts_there, has_its_colour], dim=1)
        return torch.cat([kept.float(), swerve_judge.measure(videos, scenes)[:, :4]], dim=1)

    def summarise(self, measures: Tensor, prompts: Sequence[str]) -> dict[str, float]:
        names = ("kept", "start", "colour", "pass", "error", "moves", "turns")
        return dict(zip(names, measures.mean(0).tolist(), strict=True))


def _scene_in(image: Tensor, direction: int) -> Scene:
    colour = int(image.sum((1, 2)).argmax())
    scenes = [Scene(colour, shape, direction) for shape in range(len(world.SHAPES))]
    errors = swerve_judge.templates().fit(image[:, None].expand(2, -1, -1, -1, -1), scenes).error
    return scenes[int(errors.argmin())]
