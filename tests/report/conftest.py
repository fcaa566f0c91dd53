from tests.record.records import cluster, postgres, record  # noqa: F401
