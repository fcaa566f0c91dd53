from tests.cli.simulated import simulate_fixture  # noqa: F401
