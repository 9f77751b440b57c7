"""`fvtrain export`: a trained model in the forms that other programs load."""

from fvtrain_plugins.exporting.pipeline import export

__all__ = ["export"]
