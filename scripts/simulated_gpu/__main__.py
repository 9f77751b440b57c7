"""Runs a command on the simulated GPU: python -m simulated_gpu fvtrain RECIPE"""

import os
import sys

from simulated_gpu import Unavailable, environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
except Unavailable as reason:
    sys.exit(f"there is no simulated GPU here: {reason}")
