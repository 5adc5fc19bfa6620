import os

import pytest

# Set before Flower is imported, and inherited by every process that a test starts.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
)
# Tests run side by side, so idle OpenMP threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path_factory, monkeypatch):
    """Strategies write their checkpoints under the working directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
