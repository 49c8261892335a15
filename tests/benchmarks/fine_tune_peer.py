"""Fine-tunes distilgpt2 with DDP: `fine_tune_peer.py STEPS`. Rank 0 prints the clock after each."""

import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
inner = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
model = torch.nn.parallel.DistributedDataParallel(inner)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for _ in range(int(sys.argv[1])):
    tokens = torch.randint(inner.config.vocab_size, (2, 64))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print("clock", time.perf_counter_ns(), flush=True)
dist.destroy_process_group()
