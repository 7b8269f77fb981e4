"""Replacements for the parts of asyncio whose scheduling differs between Python versions.

The standard versions take a different number of loop iterations from one release to the next, or
order their work by memory address. Either would reorder a run's commands on replay. The behaviour
of these replacements is therefore part of the stored format.
"""
