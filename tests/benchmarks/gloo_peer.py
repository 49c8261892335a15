"""One rank of two: `python gloo_peer.py MEETING_FILE CALLS FLOATS RANK` prints each call's time."""

import json
import sys
from time import perf_counter_ns

import torch
import torch.distributed as dist

meeting, calls, floats, rank = sys.argv[1], *map(int, sys.argv[2:])
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
x, times = torch.zeros(floats), []
for _ in range(calls):
    began = perf_counter_ns()
    dist.all_reduce(x)
    times.append(perf_counter_ns() - began)
dist.destroy_process_group()
print(json.dumps(times))
