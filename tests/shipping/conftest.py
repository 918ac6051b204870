"""These tests install the plugin themselves or need two hosts, so each file starts a pool of its own."""

import pytest

pytest.register_assert_rewrite("sites")
