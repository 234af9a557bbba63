"""pytest takes plugins only from the conftest.py at its root."""

pytest_plugins = ["side_by_side"]
