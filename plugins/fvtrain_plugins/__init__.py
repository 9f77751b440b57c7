"""The plugins that ship with fvtrain. They use the same API as any other package."""

from fvtrain_plugins.moved import keep_old_paths

keep_old_paths()
