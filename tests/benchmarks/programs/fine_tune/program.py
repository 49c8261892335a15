"""Fine-tunes distilgpt2 as `fine_tune_peer.py` does. Rank 0 prints the clock after each step."""

import time

import torch
from transformers import AutoModelForCausalLM

import meshd.torch


class FineTune(meshd.torch.Program):
    def build(self):
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5)

    async def step(self):
        tokens = torch.randint(self.model.config.vocab_size, (2, 64))
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        await self.average_gradients()
        self.optimizer.step()
        if self.ctx.rank == 0:
            print("clock", time.perf_counter_ns(), flush=True)
