"""What the front ends tell of themselves, to tools that they do not know.

`sources` finds the user's line behind an op. `events` carries barriers, compiles and fallbacks to listeners,
and `graphs` words those of `torch.compile`. `startup` runs when a front end is first used.
"""
