"""The workloads, in the order in which they run. Neighbours with the same cluster share their deployments."""

from bench.workloads import (
    agents,
    batches,
    bounds,
    decisions,
    history,
    isolation,
    mixed_day,
    on_demand,
    overhead,
    pausing,
    pools,
    resilience,
    routing,
    scale,
    scheduling,
    usage_report,
)

WORKLOADS = (
    *overhead.WORKLOADS,
    *agents.WORKLOADS,
    *scheduling.WORKLOADS,
    *pausing.WORKLOADS,
    *mixed_day.WORKLOADS,
    *routing.WORKLOADS,
    *pools.WORKLOADS,
    *resilience.WORKLOADS,
    *batches.WORKLOADS,
    *on_demand.WORKLOADS,
    *isolation.WORKLOADS,
    *bounds.WORKLOADS,
    *scale.WORKLOADS,
    *decisions.WORKLOADS,
    *usage_report.WORKLOADS,
    *history.WORKLOADS,
)
