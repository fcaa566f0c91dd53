from tests.cli.simulated import simulate_fixture  # noqa: F401
from tests.record.records import cluster, postgres, record  # noqa: F401
