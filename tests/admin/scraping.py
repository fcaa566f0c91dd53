"""A page of metrics, as Prometheus's own parser reads it."""

from decimal import Decimal

from prometheus_client.parser import text_string_to_metric_families


def samples(page):
    """By name, less its prefix, and then the values of its labels in the order of their names."""
    return {
        (sample.name.removeprefix("orchestrator_"), *(value for _, value in sorted(sample.labels.items()))): Decimal(
            str(sample.value)
        )
        for family in text_string_to_metric_families(page if isinstance(page, str) else page.decode())
        for sample in family.samples
    }
