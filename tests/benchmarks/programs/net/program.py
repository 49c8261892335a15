import torch
from torch import nn

import meshd.torch


class Net(meshd.torch.Program):
    def build(self):
        self.x = torch.randn(1000, 8)
        self.y = (self.x.square().sum(1) > 7).long()
        self.model = nn.Sequential(
            nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)

    async def step(self):
        batch = torch.randint(len(self.x), (64,))
        loss = nn.functional.cross_entropy(self.model(self.x[batch]), self.y[batch])
        self.optimizer.zero_grad()
        loss.backward()
        await self.average_gradients()
        self.optimizer.step()
        self.ctx.metric("loss", loss.item())
