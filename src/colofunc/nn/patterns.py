"""Which keys a query sees in block-sparse attention. These are `colofunc_kernels.patterns`, raising `cf.Error`.

>>> BigBird(block=64).density(4096)
0.08984375
"""

from colofunc_kernels import patterns
from colofunc_kernels.patterns import Pattern

from colofunc.core.errors import Error

__all__ = ["BigBird", "Custom", "Fixed", "Longformer", "Pattern", "SlidingWindow", "Variable"]


class BigBird(patterns.BigBird):
    __doc__, error = patterns.BigBird.__doc__, Error


class Custom(patterns.Custom):
    __doc__, error = patterns.Custom.__doc__, Error


class Fixed(patterns.Fixed):
    __doc__, error = patterns.Fixed.__doc__, Error


class Longformer(patterns.Longformer):
    __doc__, error = patterns.Longformer.__doc__, Error


class SlidingWindow(patterns.SlidingWindow):
    __doc__, error = patterns.SlidingWindow.__doc__, Error


class Variable(patterns.Variable):
    __doc__, error = patterns.Variable.__doc__, Error
