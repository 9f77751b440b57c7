"""Scores how well videos of the swerve world keep the image that they were to start from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.evaluation.estimates import flattened
from fvtrain_plugins.nano import intervals, swerve, swerve_judge, world
from fvtrain_plugins.nano.fitting import COLOUR_SHARE
from fvtrain_plugins.nano.world import Scene

NEAR = 1.0  # pixels


def drawn(random: Random) -> Tensor:
    """Draw a shape of any colour, anywhere, as an image [3, 16, 16] in [-1, 1]."""
    scene = world.SCENES[random.at("look").integer(len(world.SCENES))]
    start = torch.tensor([[random.at(axis).uniform() for axis in ("row", "column")]])
    return swerve.film([scene], start, torch.zeros(1, 1), frames=1)[0, :, 0]


class SwerveImages:
    """A judge whose prompts say only the direction, so all else has to come from the image.

    The first frame is given, and would pass whatever the model does. So `start` and `colour`
    look only at the frames after it.
    """

    prompts = tuple(f"a shape moving {direction}" for direction in world.DIRECTIONS)

    def image(self, number: int) -> Tensor:
        return drawn(Random("judged image", number))

    def measure(self, videos: Tensor, prompts: Sequence[str], images: Tensor) -> Tensor:
        """Return [B, 7]: kept, start and colour, and then four measures of the text judge."""
        scenes = [
            _scene_in(image, self.prompts.index(prompt))
            for image, prompt in zip(images, prompts, strict=True)
        ]
        centres = swerve_judge.templates().fit(images[:, :, None], scenes).centres[:, 0]
        generated = videos[:, :, 1:].float()
        second = swerve_judge.templates().fit(generated[:, :, :1], scenes).centres[:, 0]
        # One move back from the first frame that was made. The side of that move is free.
        heading = world.HEADINGS[[scene.direction for scene in scenes]]
        misses = [
            swerve.shortest(second - swerve.SPEED * (heading + side * heading.flip(1)) - centres)
            for side in (-1, 1)
        ]
        starts_there = torch.stack(misses).norm(dim=2).amin(0) <= NEAR
        energy = (generated + 1).square().sum((3, 4))
        in_colour = energy[torch.arange(len(scenes)), [scene.colour for scene in scenes]]
        has_its_colour = (in_colour > COLOUR_SHARE * energy.sum(1)).all(1)
        kept = torch.stack([starts_there & has_its_colour, starts_there, has_its_colour], dim=1)
        return torch.cat([kept.float(), swerve_judge.measure(videos, scenes)[:, :4]], dim=1)

    def summarise(self, measures: Tensor, prompts: Sequence[str]) -> dict[str, float]:
        names = ("kept", "start", "colour", *swerve_judge.MEANS)
        groups = intervals.by_caption(measures, prompts)
        return flattened(intervals.means(names, measures.mean(0).tolist(), groups))


def _scene_in(image: Tensor, direction: int) -> Scene:
    colour = int(image.sum((1, 2)).argmax())
    scenes = [Scene(colour, shape, direction) for shape in range(len(world.SHAPES))]
    errors = swerve_judge.templates().fit(image[:, None].expand(2, -1, -1, -1, -1), scenes).error
    return scenes[int(errors.argmin())]
