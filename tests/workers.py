"""A plugin for `make test` that keeps each expensive fixture on one xdist worker.

A module's tests run together, and so do all the modules that share a fixture of wider scope.
"""

import pytest


def _home_of_shared_fixture(item):
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        home = definitions[-1].func.__module__
        if definitions[-1].scope in ("package", "session") and home.startswith("tests."):
            return home
    return None


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    shared = {item.module: home for item in items if (home := _home_of_shared_fixture(item))}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(shared.get(item.module, item.module.__name__)))
