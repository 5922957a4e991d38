import doctest
import importlib
import pkgutil

import colofunc_kernels
import pytest

import colofunc

NAMES = [found.name for found in pkgutil.walk_packages(colofunc.__path__, "colofunc.") if "__main__" not in found.name]
NAMES += [found.name for found in pkgutil.iter_modules(colofunc_kernels.__path__, "colofunc_kernels.")]
EXAMPLES = [test for name in NAMES for test in doctest.DocTestFinder().find(importlib.import_module(name))]


@pytest.mark.parametrize("test", [test for test in EXAMPLES if test.examples], ids=lambda test: test.name)
def test_an_example_prints_what_it_shows(test):
    assert not doctest.DocTestRunner(verbose=False).run(test).failed


def test_each_module_of_the_schedules_has_an_example():
    shown = {name for name in NAMES for test in EXAMPLES if test.examples and f"{test.name}.".startswith(f"{name}.")}
    assert {getattr(colofunc.schedules, name).__module__ for name in colofunc.schedules.__all__} <= shown
