from .batch import Batch as Batch
from .config.hub import Download as Download
from .config.locations import Location as Location
from .config.options import Options as Options
from .config.recipe import Recipe as Recipe
from .config.recipe import load_recipe as load_recipe
from .errors import RunError as RunError
from .errors import UsageError as UsageError
from .formats.checkpoint import Checkpoint as Checkpoint
from .hooks import hookimpl as hookimpl
from .inference import load as load
from .parallel.ranks import local as local
from .plugins.declared_hooks import Hook as Hook
from .plugins.loading import Service as Service
from .randomness import Random as Random
from .roles.placement import Blueprint as Blueprint
from .roles.recompute import keeping_attention as keeping_attention
from .roles.role import Role as Role
from .run import Run as Run
from .system.outputs import write_file as write_file
from .system.outputs import writing as writing
from .tensors.fingerprints import fingerprint as fingerprint
from .tensors.tensor_files import write_tensors as write_tensors
from .training.loop import train as train
from .training.step import train_step as train_step

__version__: str
