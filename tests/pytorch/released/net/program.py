import torch
from torch import nn
from torch.optim import lr_scheduler

import meshd.torch


class Net(meshd.torch.Program):
    def __init__(self, ctx):
        super().__init__(ctx)
        self.after = ctx.array("after", 1, "int64")

    def build(self):
        self.before = self.ctx.array("before", 3, "float32", local=True)
        self.parts = [
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()),
            nn.Linear(3, 3),
        ]
        self.parts[1].weight = self.parts[0][0].weight
        self.late = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.sgd = torch.optim.SGD(self.parts[0].parameters(), 0.1, momentum=0.9)
        self.adam = torch.optim.Adam([self.late, self.parts[1].bias])
        first, second = lr_scheduler.LinearLR(self.sgd), lr_scheduler.MultiStepLR(self.sgd, [1, 4])
        self.schedule = lr_scheduler.SequentialLR(self.sgd, [first, second], [3])

    async def step(self):
        loss = self.parts[1](self.parts[0](torch.randn(4, 3))).square().mean()
        if self.ctx.step > 6:
            loss = loss + self.late.sum()
        self.sgd.zero_grad()
        self.adam.zero_grad()
        loss.backward()
        await self.average_gradients()
        self.sgd.step()
        self.adam.step()
        self.schedule.step()
        self.before += self.ctx.rank + 1
        self.after += 2
