"""Showing users what Wick did.

`sources` finds the user's line behind an op. `device` and `graphs` follow the front ends, and tell `events`
of barriers, compiles and fallbacks, which `explanation` collects. `profiler` times kernels and `page` draws
them. `check` runs eager beside Wick. `startup` switches on what the environment asks for.
"""
