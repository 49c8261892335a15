"""`learners.py HOW [EPOCHS]`: ordinary data-parallel training. Rank 0 prints the weights'
digest."""

import hashlib
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

how, epochs = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 6


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(2048, 32)
        self.y = (self.x @ torch.randn(32, 10)).argmax(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(32) * random.random(), self.y[index]


dist.init_process_group("gloo")
torch.manual_seed(0)
random.seed(dist.get_rank())
data = Noisy()
layers = nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
net = model = nn.Sequential(*layers)
if how == "fsdp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (net[0], net[4], net):
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(net)
if how == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler, num_workers=2 * (how == "workers"))

for epoch in range(epochs):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item()!r}")

digest = hashlib.sha256()
for tensor in net.state_dict().values():
    digest.update(
        (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).numpy().tobytes()
    )
if dist.get_rank() == 0:
    print(digest.hexdigest())
dist.destroy_process_group()
