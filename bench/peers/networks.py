"""PyTorch's equals of the convolutional networks that Abreast reads from files or has as recipes.

Images come with their channels last, which is also PyTorch's faster layout.
"""

import torch
from torch import nn
from torch.nn import functional


def channels_last(model: nn.Module) -> nn.Module:
    model.register_forward_pre_hook(lambda _, x: x[0].permute(0, 3, 1, 2))
    return model.to(memory_format=torch.channels_last)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x).add_(self.skip(x)), inplace=True)


def resnet() -> nn.Module:
    stem = [nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    blocks = [Residual(16, 16), Residual(16, 32), Residual(32, 64)]
    return channels_last(
        nn.Sequential(*stem, *blocks, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10))
    )


def darknet(inputs: int, outputs: int, size: int = 3) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


class TinyYolo(nn.Module):
    """For three classes. Its outputs come as one row, for a loss that costs next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        layers = [darknet(3, 16)]
        for width in (16, 32, 64, 128):
            layers += [nn.MaxPool2d(2), darknet(width, 2 * width)]
        self.fine = nn.Sequential(*layers)
        self.coarse = nn.Sequential(
            *(nn.MaxPool2d(2), darknet(256, 512), nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)),
            *(darknet(512, 1024), darknet(1024, 256, 1)),
        )
        self.up = nn.Sequential(darknet(256, 128, 1), nn.Upsample(scale_factor=2))
        self.coarse_head = nn.Sequential(darknet(256, 512), nn.Conv2d(512, 24, 1))
        self.fine_head = nn.Sequential(darknet(384, 256), nn.Conv2d(256, 24, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine = self.fine(x)
        coarse = self.coarse(fine)
        outputs = self.coarse_head(coarse), self.fine_head(torch.cat([self.up(coarse), fine], 1))
        return torch.cat([output.flatten(1) for output in outputs], 1)


class SmallSpeech(nn.Module):
    """For utterances of one length, so that it needs no packing and no masks."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(1, 16, 5, 2, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
            nn.Conv2d(16, 16, (3, 5), (1, 2), (1, 2), bias=False),
            *(nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        )
        self.gru = nn.GRU(160, 128, 2, bidirectional=True)
        self.head = nn.Sequential(
            nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(256, 29)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(
            self.gru(self.convolutions(x).permute(2, 0, 3, 1).flatten(2))[0]
        )
        return logits


def ctc_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    steps, samples, _ = logits.shape
    lengths = (steps,) * samples, (labels.shape[1],) * samples
    return functional.ctc_loss(logits.log_softmax(2), labels, *lengths, blank=28)  # type: ignore[arg-type]
