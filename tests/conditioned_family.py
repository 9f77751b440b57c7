"""A family whose model takes more than text: the colour of the clip's first pixel."""

from fvtrain_plugins.api import Condition, DataField
from fvtrain_plugins.wan.plugin import WanFamily


class FirstPixel(WanFamily):
    data_fields = (DataField("corner", (3,), lambda pixels: pixels[:, 0, 0, 0]),)

    def condition(self, data):
        return Condition(data["text"], {"corner": data["corner"]})

    def blueprint(self, run, role, weights):
        return self._taking_the_corner(super().blueprint(run, role, weights))

    def sketch(self, run, role, depth):
        return self._taking_the_corner(super().sketch(run, role, depth))

    def _taking_the_corner(self, blueprint):
        plain = blueprint.module.forward

        def forward(latents, timesteps, text, corner):
            self.seen = corner
            return plain(latents + corner.mean(1).view(-1, 1, 1, 1, 1), timesteps, text)

        blueprint.module.forward = forward
        return blueprint
