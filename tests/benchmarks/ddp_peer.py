"""DDP under torchrun or exec: `ddp_peer.py FIFO WIDTH STEPS`. For each letter in the FIFO, rank 0
prints each step's nanoseconds as JSON. With a FIFO of `-`, it trains for STEPS steps, and after
each one writes the clock and its pid to the file in $BEATS, which no recovery takes back."""

import ctypes
import json
import os
import sys
from time import perf_counter_ns

import torch
import torch.distributed as dist
from torch import nn

fifo, width, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(32, 64), torch.randint(10, (32,))


def step():
    began = perf_counter_ns()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    return perf_counter_ns() - began


if fifo == "-":
    libc = ctypes.CDLL(None)
    for _ in range(steps):
        step()
        if dist.get_rank() == 0 and "BEATS" in os.environ:
            fd = libc.open(os.fsencode(os.environ["BEATS"]), os.O_WRONLY | os.O_APPEND)
            os.write(fd, b"%d %d\n" % (perf_counter_ns(), os.getpid()))
            os.close(fd)
else:
    turns = open(fifo, "rb", buffering=0)  # noqa: SIM115
    while turns.read(1):
        times = [step() for _ in range(steps)]
        if dist.get_rank() == 0:
            print(json.dumps(times), flush=True)
dist.destroy_process_group()
