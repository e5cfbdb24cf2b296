"""The workloads, in the order in which they run. Neighbours with the same cluster share their deployments."""

from bench.workloads import isolation, on_demand, overhead, real_engine, resilience, scale, scheduling

WORKLOADS = (
    *overhead.WORKLOADS,
    *scheduling.WORKLOADS,
    *resilience.WORKLOADS,
    *scale.WORKLOADS,
    *isolation.WORKLOADS,
    *real_engine.WORKLOADS,
    *on_demand.WORKLOADS,
)
