"""`fvtrain.load`. It needs a model, so a plugin implements it."""

from fvtrain.system.installed import entry_points

load = entry_points(group="fvtrain.inference")["load"].load()
