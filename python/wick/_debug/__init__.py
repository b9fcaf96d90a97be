"""Showing users what Wick did, from what the front ends tell `_reports`.

`device` follows the device's programs and ops, and `explanation` collects events. `profiler` times kernels
and `page` draws them. `check` runs eager beside Wick. `environment` obeys WICK_CHECK and WICK_DEBUG.
"""
