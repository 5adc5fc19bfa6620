"""The model, the data and the loops."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    """Classifies 8x8 pictures."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.pool = nn.AvgPool2d(2)
        self.fc = nn.Linear(128, 10)

    def forward(self, x):
        """Return the logits."""
        x = self.pool(F.gelu(self.conv1(x)))
        x = self.pool(F.gelu(self.conv2(x)))
        return self.fc(x.view(x.size(0), -1))


def load_data(partition, partitions):
    """Return a client's loaders for training and for testing."""
    digits = load_digits()
    images = torch.tensor(digits.images[partition::partitions, None] / 4 - 1, dtype=torch.float32)
    labels = torch.tensor(digits.target[partition::partitions])
    held_out = len(labels) // 5
    train = TensorDataset(images[held_out:], labels[held_out:])
    test = TensorDataset(images[:held_out], labels[:held_out])
    order = torch.Generator().manual_seed(partition)
    return DataLoader(train, 16, shuffle=True, generator=order), DataLoader(test, 64)


def train(model, loader, learning_rate, device):
    """Train for one epoch."""
    model.to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()


@torch.no_grad()
def test(model, loader, device):
    """Return the accuracy."""
    model.to(device).eval()
    hits = [model(images.to(device)).argmax(1).cpu() == labels for images, labels in loader]
    return torch.cat(hits).float().mean().item()
