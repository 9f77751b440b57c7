"""The plugins that ship with fvtrain. They use the same API as any other package."""
