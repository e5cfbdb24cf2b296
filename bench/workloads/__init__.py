"""The workloads, in the order in which they run. Neighbours with the same cluster share their deployments."""

from bench.workloads import (
    batches,
    isolation,
    on_demand,
    overhead,
    pausing,
    pools,
    real_engine,
    resilience,
    routing,
    scale,
    scheduling,
    script_time,
)

WORKLOADS = (
    *overhead.WORKLOADS,
    *scheduling.WORKLOADS,
    *routing.WORKLOADS,
    *pausing.WORKLOADS,
    *pools.WORKLOADS,
    *script_time.WORKLOADS,
    *resilience.WORKLOADS,
    *scale.WORKLOADS,
    *isolation.WORKLOADS,
    *batches.WORKLOADS,
    *real_engine.WORKLOADS,
    *on_demand.WORKLOADS,
)
