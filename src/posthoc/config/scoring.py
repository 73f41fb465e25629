"""Features and metrics of the user's, which a config or a flag names as FILE.py:NAME."""

from collections.abc import Callable
from typing import Any

from posthoc.config.targets import Importer, Target
from posthoc.errors import PosthocError
from posthoc.metrics.features.own import OwnCode
from posthoc.metrics.features.table import check_features, names_code
from posthoc.metrics.metric import Metric
from posthoc.metrics.registry import metric_named


def scoring_targets(*names: object) -> list[Target]:
    """The code that these names of features or metrics would run. A stored config's must be trusted."""
    return [Target(target=name) for name in names if isinstance(name, str) and names_code(name)]


def find_features(name: str | Callable[..., Any], importer: Importer) -> str | OwnCode:
    """What `FeatureChoice` takes as its name."""
    if not isinstance(name, str):
        return OwnCode(name)
    if not names_code(name):
        return check_features(name)
    return OwnCode(importer.find(name), importer.fingerprint(scoring_targets(name)))


def find_metric(name: str | Metric, importer: Importer) -> Metric:
    if isinstance(name, Metric) or not names_code(name):
        return metric_named(name)
    kind = importer.find(name)
    if not (isinstance(kind, type) and issubclass(kind, Metric) and hasattr(kind, "name")):
        raise PosthocError(f"'{name}' is not a metric. Name a subclass of Metric that sets `name`.")
    return importer.build(name, {})
