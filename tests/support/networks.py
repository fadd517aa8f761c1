"""Three of the networks that people train, each with two batches of 8, a loss and a rate."""

import torch
from torch import nn
from torch.nn import functional


def normalized(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = normalized(inputs, outputs, 3, stride)
        self.second = normalized(outputs, outputs, 3, 1)
        self.skip = normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.skip(x)
        return y.relu_()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    return (
        model,
        torch.randn(16, 3, 32, 32),
        torch.randint(10, (16,)),
        functional.cross_entropy,
        0.001,
    )


def gpt2():
    import transformers

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50, "n_positions": 12}
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, **ends))
    tokens = torch.randint(50, (16, 13))

    def loss(output, labels):
        return functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())

    return model, tokens[:, :-1], tokens[:, 1:], loss, 0.1


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, 5)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0]).transpose(1, 2)


def lstm():
    tokens, tags = torch.randint(20, (16, 6)), torch.randint(5, (16, 6))
    return Tagger(), tokens, tags, functional.cross_entropy, 0.5


NETWORKS = {"resnet18": resnet18, "gpt2": gpt2, "lstm": lstm}
