"""The modules that Abreast and DDP both train."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from bench.peers.networks import SmallSpeech, TinyYolo, channels_last, ctc_loss, resnet


class Rice(nn.Module):
    """Time-major, which is the layout that PyTorch's GRU works in."""

    def __init__(self, cell: Callable[[int, int], nn.Module] = nn.GRU) -> None:
        super().__init__()
        self.cells = nn.ModuleList([cell(1, 32), cell(32, 64), cell(64, 128)])
        self.head = nn.Sequential(nn.BatchNorm1d(128, 1e-3, 0.01), nn.Linear(128, 1), nn.Sigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.transpose(0, 1).contiguous()
        for cell in self.cells:
            x, last = cell(x)
        output: torch.Tensor = self.head(last[0].view(-1, 128))
        return output


def mlp() -> nn.Module:
    hidden = [layer for width in (784, 1024, 1024) for layer in (nn.Linear(width, 1024), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(1024, 10))


def dense() -> nn.Module:
    layers = [layer for _ in range(8) for layer in (nn.Linear(2048, 2048), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    """Channels last, which is PyTorch's faster layout on a CPU."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    model.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    return model.to(memory_format=torch.channels_last)


def resnet18() -> nn.Module:
    import torchvision  # which takes a second, and which no other module needs

    return channels_last(torchvision.models.resnet18())


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, 256)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(256, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.head(self.encoder(self.embedding(tokens)).mean(1))
        return output


MODULES: dict[str, tuple[Callable[[], nn.Module], Callable[..., torch.Tensor]]] = {
    "MLP": (mlp, functional.cross_entropy),
    "CNN": (cnn, functional.cross_entropy),
    "Transformer": (Transformer, functional.cross_entropy),
    "Rice": (Rice, functional.mse_loss),
    "RiceLSTM": (lambda: Rice(nn.LSTM), functional.mse_loss),
    "Dense": (dense, functional.mse_loss),
    "ResNet": (resnet, functional.cross_entropy),
    "ResNet18": (resnet18, functional.cross_entropy),
    "Speech": (lambda: channels_last(SmallSpeech()), ctc_loss),
    "YOLO": (lambda: channels_last(TinyYolo()), lambda outputs, _: outputs.square().mean()),
}


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), eps=1e-7, fused=True)
