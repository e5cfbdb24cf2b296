"""Who waits, who goes next and where: all policy, with no I/O and no clock.

Start at `core.Scheduler.step`, which turns `events` into actions. docs/architecture.md says which rule is in which
module.
"""
