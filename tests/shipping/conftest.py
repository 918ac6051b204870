"""These tests install the plugin themselves, so each file replaces whatever pool is up with a stock one."""

import pytest

pytest.register_assert_rewrite("sites")


def pytest_collection_modifyitems(config, items):
    if "packages" not in config.getoption("-m"):
        slow = [item for item in items if item.get_closest_marker("packages")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
