"""Python imports this as it starts, if this folder is on its path."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
try:
    import_module("simulated_gpu").start()
except Exception as error:  # Python would print it and go on, on the CPU
    sys.exit(f"the simulated GPU did not start: {error!r}")
