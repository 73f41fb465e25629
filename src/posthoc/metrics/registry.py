"""The table of metrics."""

from posthoc.errors import PosthocError, suggestion
from posthoc.metrics.agreement import Agreement
from posthoc.metrics.fit import SourceFit
from posthoc.metrics.metric import Metric
from posthoc.metrics.mmd import Mmd
from posthoc.metrics.standard import Copies, Detail, Frechet, Kid, Loss

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (Mmd(), Frechet(), Kid(), SourceFit(), Loss(), Agreement(), Copies(), Detail())
}


def register_metric(metric: Metric) -> Metric:
    """Let configs and commands in this process name `metric`."""
    if not isinstance(metric, Metric) or not isinstance(getattr(metric, "name", None), str):
        raise PosthocError(f"{metric!r} is not a metric. Give an instance of a Metric that has a name.")
    METRICS[metric.name] = metric
    return metric


def metric_named(name: str | Metric) -> Metric:
    if isinstance(name, Metric):
        return name
    if name not in METRICS:
        raise PosthocError(f"there is no metric called '{name}'.{suggestion(name, METRICS)}")
    return METRICS[name]
