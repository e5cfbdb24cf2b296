"""The real scheduler among modelled fronts, daemons, engines and Redis, on a clock that is a number.

`world.World` runs a `scenario.Scenario`, and checks the invariants as it goes.
"""
