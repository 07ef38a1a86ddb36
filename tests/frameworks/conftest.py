"""A process in which JAX has run cannot fork, so a test that is marked `apart` runs in one that they all share."""

import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import cloudpickle
import pytest


@cache
def other_process():
    return ProcessPoolExecutor(1, get_context("spawn"))


class Calling:
    """Unpickling it makes the call, so that the other process need not import this file."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("apart"):
        return None
    cloudpickle.register_pickle_by_value(pyfuncitem.module)  # with its asserts as pytest has rewritten them
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    other_process().submit(pickle.loads, cloudpickle.dumps(Calling(partial(pyfuncitem.obj, **arguments)))).result()
    return True
