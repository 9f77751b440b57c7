"""Runs a command on the simulated GPU: python -m simulated_gpu fvtrain RECIPE"""

import os
import sys

from simulated_gpu import SITE, Unavailable, build

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    build()
except Unavailable as reason:
    sys.exit(f"there is no simulated GPU here: {reason}")
paths = filter(None, [SITE, os.environ.get("PYTHONPATH")])
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
