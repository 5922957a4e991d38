"""The Triton forms. Only these modules import Triton, and a module is imported when its kernel is first chosen."""
