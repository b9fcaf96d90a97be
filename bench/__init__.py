"""Wick beside its peers. `python -m bench --help` lists the options, and docs/results.md has the figures.

`workloads` and `suites` say what is measured, `runners` who is, and `targets` and each suite what is
expected. A run writes results.md, results.json and results.svg after each workload. Its exit status is 1 if
a runner fails or gives a wrong result; a missed target is only marked. Inductor needs a C++ compiler. On
two cores the models take about 40 minutes with warm caches, and hours with cold ones and the search for the
peers' best settings.

Each runner has its own process, which is stopped whenever it is not its turn, since idle workers spin. A
turn is one untimed step and then 0.15 s of timed ones, and the order rotates from round to round. Inputs
are converted and moved before the timing. A step on a device includes its barrier and the copy of the
result to the CPU. Wick always gets contiguous tensors and the system's allocator.

The columns of a report:

- Spread is the interquartile range of the timed steps over their median.
- Share is operations or bytes a second over the machine's limit, which bench/c/peak.c measures. Operations
  are those of direct convolution, with backward as two forwards, so Winograd's method can pass 100%.
- First call goes from a plain model to its first result, in a new process with empty compiler caches,
  without the imports.
- Peak is the most that the process held resident. Inductor's C++ compiler runs in others, and is not
  counted.
- Working is the most resident data during steady steps, less what the plain model and its inputs took. Free
  heap is returned to the system before each reading.
- Error is the relative L2 distance from plain eager, after the timing. For training, one step is taken from
  the initial weights, and its update has a wider bound, since one ReLU that flips moves it by percents.
"""
