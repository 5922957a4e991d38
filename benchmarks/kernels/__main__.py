import sys

from benchmarks.kernels.cli import main

sys.exit(main())
