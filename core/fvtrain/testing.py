"""Helpers for plugin authors' tests. They need a model, so a plugin implements them."""

from fvtrain.system.installed import entry_points

_helpers = entry_points(group="fvtrain.testing")
train_on_nano = _helpers["train_on_nano"].load()
check_resume = _helpers["check_resume"].load()
