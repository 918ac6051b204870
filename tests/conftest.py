import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pool", choices=("25", "23", "vm"), default="25", help="the sandbox that pool tests run on")
    parser.addoption("--soak-jobs", type=int, default=24, help="jobs in the fault run")
    parser.addoption("--soak-seed", type=int, default=1, help="seed of the fault run")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--pool") != "vm":
        elsewhere = [item for item in items if item.get_closest_marker("vm")]
        config.hook.pytest_deselected(items=elsewhere)
        items[:] = [item for item in items if item not in elsewhere]


pytest.register_assert_rewrite("harness")
