"""The layers that controls add to a model, and how its forward applies them."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from fvtrain import UsageError
from fvtrain_plugins.protocols.control import Control, Site


class ControlLayers(nn.ModuleDict):
    """A model that takes controls has one as `controls`, and gets their values as keywords.

    A layer for `time` returns [B, F, width], to add to each frame's time embedding. One for
    `tokens` returns [B, tokens, width], to add to the patch embeddings.

    For `attention`, each block's `attn1` gets a layer of its own, and attends a second time.
    `layer.before(part, x, values)` changes the "query", "key" or "value", which is normed, has no
    RoPE, and is [B, tokens, heads, D]. `layer.after(attended, values)` joins the usual output.
    """

    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.width, self.patch = width, patch
        self.sites: dict[str, Site] = {}  # by control
        self.layer_names: dict[str, str] = {}

    def add(self, control: Control, channels: int, blocks: Sequence[nn.Module]) -> list[nn.Module]:
        """Build the control's layers, put them in their places, and return them."""
        self.sites[control.name] = control.adds_to
        name = self.layer_names[control.name] = control.layer_name
        in_blocks = control.adds_to == "attention"
        owners = [block.get_submodule("attn1") for block in blocks] if in_blocks else [self]
        for owner in owners:
            owner.add_module(name, control.layer(channels, self.width, self.patch))
        return [owner.get_submodule(name) for owner in owners]

    def check(self, values: Mapping[str, Tensor]) -> None:
        if values.keys() != self.sites.keys():
            given, taken = (", ".join(names) or "none" for names in (values, self.sites))
            raise UsageError(f"the model is given {given}, but the controls it takes are {taken}")

    def output_for(self, site: Site, values: Mapping[str, Tensor]) -> Tensor | None:
        """Return the sum of that site's layers, if it has any."""
        total = None
        for name in self.at(site):
            layer = self[self.layer_names[name]]
            output = layer(values[name].type_as(next(layer.parameters())))
            total = output if total is None else total + output
        return total

    def for_attention(self, values: Mapping[str, Tensor], tokens: int) -> tuple[str, Tensor] | None:
        """Return the name of the layer in `attn1`, and its values [B, tokens, channels]."""
        for name in self.at("attention"):
            by_frame = values[name].flatten(2).mT
            by_token = by_frame.repeat_interleave(tokens // by_frame.shape[1], dim=1)
            return self.layer_names[name], by_token
        return None

    def size(self, site: Site) -> int:
        """The weights of that site's matrices, to estimate its FLOPs."""
        layers = (self[self.layer_names[name]] for name in self.at(site))
        return sum(w.numel() for layer in layers for w in layer.parameters() if w.ndim > 1)

    def at(self, site: Site) -> list[str]:
        return [name for name, its_site in self.sites.items() if its_site == site]
