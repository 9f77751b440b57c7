"""A condition for each frame: a video of depth, pose or edges that the result should follow."""

from torch import Tensor, nn

from fvtrain_plugins.api import Control


class PatchEmbedder(nn.Module):
    """Gives each token the control's latents at its own place. It starts as no change."""

    def __init__(self, channels: int, width: int, patch: int) -> None:
        super().__init__()
        self.patches = nn.Conv3d(channels, width, (1, patch, patch), stride=(1, patch, patch))
        self.out = nn.Linear(width, width)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, latents: Tensor) -> Tensor:
        tokens: Tensor = self.out(self.patches(latents).flatten(2).mT)
        return tokens


class ControlVideo:
    """Makes each video follow another: `clip_control.mp4` beside `clip.mp4`."""

    kind = "model"
    control = Control(name="control", layer=PatchEmbedder, adds_to="tokens")
