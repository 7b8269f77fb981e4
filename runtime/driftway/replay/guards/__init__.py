"""Run-time checks that keep workflow code deterministic.

The source scan in `driftway.definition` rejects nondeterministic calls in the project's own code.
These guards cover the code that it cannot see, such as libraries. That code gets the turn's time
and seeded random numbers. A call that cannot be made repeatable blocks the run.
"""
