import gc
import os

import torch


def pytest_configure():
    """Each worker has a core. With more threads, a parallel op would spin until its other thread is scheduled."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_finish():
    """torch and transformers leave a million objects that never die, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its own objects as leaks
