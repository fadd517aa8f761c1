"""Small models of twelve families, each with its batches and its usual training step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

SIZES = (14, 14, 2)  # The last leaves one of three devices without a sample.
WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
LAYERS = WIDTHS | {"num_hidden_layers": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def descend(loss_of):
    def step(model, optimizers, batch):
        optimizers[0].zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizers[0].step()

    return step


descend_on_own_loss = descend(lambda model, batch: model(**batch).loss)


@dataclass
class Family:
    model: Callable
    batch: Callable
    step: Callable = descend_on_own_loss
    parts: Callable = lambda model: [model]  # Each has an optimizer.


def text(count):
    lengths = torch.randint(3, 12, (count,))
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.randint(3, 50, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def pictures(count, size=16):
    return torch.randn(count, 3, size, size)


def llama():
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, use_cache=False, **LAYERS)
    )
    model.activation_checkpointing_enable()
    return model


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, dropout_rate=0, decoder_start_token_id=0, **sizes)
    )


def whisper():
    sizes = {
        "d_model": 32,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "max_target_positions": 16,
    }
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    tokens = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
    )
    return transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=50, begin_suppress_tokens=None, **sizes, **tokens)
    )


def mixtral(**options):
    experts = {"num_local_experts": 4, "output_router_logits": True, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=50, **LAYERS, **experts, **options)
    )


def clip():
    words = LAYERS | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2}
    sight = LAYERS | {"image_size": 16, "patch_size": 4}
    return transformers.CLIPModel(
        transformers.CLIPConfig(text_config=words, vision_config=sight, projection_dim=16)
    )


def captioned(count):
    return {"input_ids": text(count)["input_ids"], "pixel_values": pictures(count)}


def smoothed(model):
    """A ReLU that rounding puts on its other side would change a whole gradient."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.SiLU(inplace=True))
    return model


def resnet():
    import torchvision

    return smoothed(torchvision.models.resnet18(num_classes=5))


def mixup_loss(model, batch):
    (x, y), weight = batch, np.random.beta(1, 1)
    order = torch.randperm(len(x)).to(x.device)
    output = model(weight * x + (1 - weight) * x[order])
    losses = [
        functional.cross_entropy(output, labels, label_smoothing=0.1) for labels in (y, y[order])
    ]
    return weight * losses[0] + (1 - weight) * losses[1]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.GELU()
        )
        self.bottom = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.PReLU()
        )
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        deep = self.bottom(skip)
        wide = functional.interpolate(deep, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([skip, self.up(deep), wide], 1))


def dice_loss(model, batch):
    logits, wanted = model(batch[0]), functional.one_hot(batch[1], 3).permute(0, 3, 1, 2)
    found, axes = logits.softmax(1), (0, 2, 3)
    dice = 2 * (found * wanted).sum(axes) / (found + wanted).sum(axes)
    return 1 - dice.mean() + functional.cross_entropy(logits, batch[1])


def gan():
    generator = [
        nn.ConvTranspose2d(6, 16, 4, bias=False),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.ConvTranspose2d(16, 3, 4, 4),
        nn.Tanh(),
    ]
    first = nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 8, 4, 4))
    critic = [
        first,
        nn.SiLU(),
        nn.Conv2d(8, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.Flatten(),
        nn.Linear(32, 1),
    ]
    return nn.ModuleList([nn.Sequential(*generator), nn.Sequential(*critic)])


def gan_step(model, optimizers, real):
    generator, critic = model
    fake = generator(torch.randn(len(real), 6, 1, 1).to(real.device))
    score = critic(real.requires_grad_())
    (slope,) = torch.autograd.grad(score.tanh().sum(), real, create_graph=True)
    optimizers[1].zero_grad()
    (functional.softplus(-score).mean() + slope.square().sum((1, 2, 3)).mean()).backward()
    functional.softplus(critic(fake.detach())).mean().backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    functional.softplus(-critic(fake)).mean().backward()
    optimizers[0].step()


class Carrying(nn.Module):
    """A language model with time first, whose state goes from batch to batch."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(50, 8),
            nn.LSTM(8, 16, 2),
            nn.Linear(16, 50),
        )
        self.state = None

    def forward(self, tokens):
        state = self.state and tuple(
            x.detach()[:, : tokens.shape[1]].contiguous() for x in self.state
        )
        output, self.state = self.lstm(self.embedding(tokens[:-1]), state)
        return functional.cross_entropy(self.head(output).flatten(0, 1), tokens[1:].flatten())


def detector():
    from torchvision.models import detection

    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 4, 4), nn.SiLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.SiLU()
    )
    backbone.out_channels = 16
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    sizes = {
        "min_size": 48,
        "max_size": 64,
        "rpn_post_nms_top_n_train": 8,
        "rpn_batch_size_per_image": 16,
    }
    head = detection.faster_rcnn.TwoMLPHead(16 * 7 * 7, 32)
    predictor = detection.faster_rcnn.FastRCNNPredictor(32, 3)
    return detection.FasterRCNN(
        backbone, rpn_anchor_generator=anchors, box_head=head, box_predictor=predictor, **sizes
    )


def scenes(count):
    def target(boxes):
        corners = 20 * torch.rand(boxes, 2)
        return {
            "boxes": torch.cat([corners, corners + 16], 1),
            "labels": torch.randint(1, 3, (boxes,)),
        }

    return [torch.rand(3, 40 + 4 * (i % 3), 48) for i in range(count)], [
        target(1 + i % 2) for i in range(count)
    ]


FAMILIES = {
    "BERT": Family(
        lambda: transformers.BertForMaskedLM(
            transformers.BertConfig(vocab_size=50, **LAYERS, **NO_DROPOUT)
        ),
        text,
    ),
    "Llama": Family(llama, text),
    "T5": Family(t5, text),
    "Whisper": Family(
        whisper, lambda n: {"input_features": torch.randn(n, 8, 20), "labels": text(n)["labels"]}
    ),
    "ViT": Family(
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=16, patch_size=4, **LAYERS)
        ),
        lambda n: {"pixel_values": pictures(n), "labels": torch.randint(2, (n,))},
    ),
    "Mixtral": Family(mixtral, text),
    "Mixtral, expert by expert": Family(lambda: mixtral(experts_implementation="eager"), text),
    "CLIP": Family(clip, captioned, descend(lambda model, x: model(**x, return_loss=True).loss)),
    "ResNet": Family(
        resnet, lambda n: (pictures(n, 64), torch.randint(5, (n,))), descend(mixup_loss)
    ),
    "U-Net": Family(
        UNet, lambda n: (pictures(n), torch.randint(3, (n, 16, 16))), descend(dice_loss)
    ),
    "GAN": Family(gan, pictures, gan_step, parts=list),
    "LSTM": Family(
        Carrying, lambda n: torch.randint(50, (9, n)), descend(lambda model, x: model(x))
    ),
    "Faster R-CNN": Family(detector, scenes, descend(lambda model, x: sum(model(*x).values()))),
}


def build(names):
    """Returns all the models as one, and each one's optimizers."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    models = nn.ModuleDict({name: FAMILIES[name].model() for name in names})
    # An attention key's bias has no gradient, so one that began at 0 would hold only rounding.
    for parameter in (x for x in models.parameters() if not x.any()):
        nn.init.normal_(parameter, std=0.02)
    return models, {
        name: [
            torch.optim.SGD(x.parameters(), 0.1, momentum=0.9) for x in FAMILIES[name].parts(model)
        ]
        for name, model in models.items()
    }


def batches_of(name):
    torch.manual_seed(1)
    np.random.seed(1)
    return [FAMILIES[name].batch(size) for size in SIZES]
