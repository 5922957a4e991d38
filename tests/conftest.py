import gc


def pytest_collection_finish():
    """torch and transformers leave a million objects that never die, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its own objects as leaks
