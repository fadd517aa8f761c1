"""A plain loop for a model that no one device can hold: it needs 128 MiB, and each has 100.

    python memory.py

On real cards, leave the limit out and make the model as large as they are together.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast

abreast.start(memory_limit="100MiB")

with torch.device("meta"):  # so that each worker makes only the parts that it holds
    model = nn.Sequential(*(m for _ in range(32) for m in (nn.Linear(512, 512), nn.LayerNorm(512))))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
x = torch.randn(256, 512)
loader = DataLoader(TensorDataset(x, x.flip(1)), batch_size=32, shuffle=True)

loop = abreast.Loop(model, optimizer)
for epoch in loop.epochs(2):
    for inputs, targets in loop.batches(loader):
        optimizer.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1} ends with a loss of {loss.item():.4f}")

for device in loop.finish()["devices"]:
    print(f"{device['name']} held {device['weight_bytes'] / 2**20:.0f} MiB of the weights")
