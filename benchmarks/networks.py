"""The architectures of the zoo. Nothing is downloaded."""

import torch
from torch import Tensor, nn


def _conv(cin: int, cout: int, k: int = 1, s: int = 1, p: int | None = None) -> nn.Module:
    pad = k // 2 if p is None else p
    return nn.Sequential(nn.Conv2d(cin, cout, k, s, pad, bias=False), nn.BatchNorm2d(cout), nn.SiLU())


class _C3(nn.Module):
    def __init__(self, cin: int, cout: int, depth: int, residual: bool = True) -> None:
        super().__init__()
        mid = cout // 2
        self.main, self.side, self.join = _conv(cin, mid), _conv(cin, mid), _conv(2 * mid, cout)
        self.blocks = nn.ModuleList(nn.Sequential(_conv(mid, mid), _conv(mid, mid, 3)) for _ in range(depth))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.residual else block(y)
        return self.join(torch.cat([y, self.side(x)], 1))


class YoloV5(nn.Module):
    """The v6.0 layout, up to the sigmoid of its three detection heads."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        a, b, c, d, e = (width * m for m in (1, 2, 4, 8, 16))
        self.p3 = nn.Sequential(
            _conv(3, a, 6, 2, 2), _conv(a, b, 3, 2), _C3(b, b, depth), _conv(b, c, 3, 2), _C3(c, c, 2 * depth)
        )
        self.p4 = nn.Sequential(_conv(c, d, 3, 2), _C3(d, d, 3 * depth))
        self.p5 = nn.Sequential(_conv(d, e, 3, 2), _C3(e, e, depth), _conv(e, d))
        self.pool, self.up = nn.MaxPool2d(5, 1, 2), nn.Upsample(scale_factor=2)
        self.top = nn.Sequential(_conv(4 * d, e), _conv(e, d))
        self.mid = nn.Sequential(_C3(e, d, depth, False), _conv(d, c))
        self.small, self.medium, self.large = _C3(d, c, depth, False), _C3(d, d, depth, False), _C3(e, e, depth, False)
        self.down3, self.down4 = _conv(c, c, 3, 2), _conv(d, d, 3, 2)
        self.heads = nn.ModuleList(nn.Conv2d(n, 255, 1) for n in (c, d, e))

    def forward(self, x: Tensor) -> Tensor:
        p3 = self.p3(x)
        p4 = self.p4(p3)
        pyramid = [self.p5(p4)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        top = self.top(torch.cat(pyramid, 1))
        mid = self.mid(torch.cat([self.up(top), p4], 1))
        small = self.small(torch.cat([self.up(mid), p3], 1))
        medium = self.medium(torch.cat([self.down3(small), mid], 1))
        large = self.large(torch.cat([self.down4(medium), top], 1))
        maps = [head(f) for head, f in zip(self.heads, (small, medium, large), strict=True)]
        return torch.cat([m.unflatten(1, (3, 85)).permute(0, 1, 3, 4, 2).flatten(1, 3) for m in maps], 1).sigmoid()


class _TemporalShift(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        clip = x.reshape(-1, 8, *x.shape[1:])  # the TorchScript exporter fixes the batch size at an unflatten
        fold = clip.shape[2] // 8
        out = torch.zeros_like(clip)
        out[:, :-1, :fold] = clip[:, 1:, :fold]
        out[:, 1:, fold : 2 * fold] = clip[:, :-1, fold : 2 * fold]
        out[:, :, 2 * fold :] = clip[:, :, 2 * fold :]
        return out.flatten(0, 1)


class Tsm(nn.Module):
    """ResNet-50 with a temporal shift before each block, on clips of 8 frames."""

    def __init__(self) -> None:
        super().__init__()
        self.net = from_torchvision("resnet50")
        for stage in (self.net.layer1, self.net.layer2, self.net.layer3, self.net.layer4):
            for block in stage:
                block.conv1 = nn.Sequential(_TemporalShift(), block.conv1)

    def forward(self, clips: Tensor) -> Tensor:
        return self.net(clips.flatten(0, 1)).reshape(-1, 8, 1000).mean(1)


class Bert(nn.Module):
    def __init__(self, **sizes: int) -> None:
        super().__init__()
        from transformers import BertConfig, BertModel

        self.net = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state


class Transformer(nn.Module):
    """Hides the optional arguments of nn.Transformer, which the TorchScript exporter would turn into tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Transformer(batch_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return self.net(source, target)


def lenet5() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 20, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.Tanh(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, 500), nn.Tanh(), nn.Linear(500, 10),
    )  # fmt: skip


def from_torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, weights=None)


def from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=False)
