"""The zoo's networks that no repository has in a form that optimum can export."""

import re
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn


class BiLstm(nn.Module):
    """A text classifier of two layers."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(20_000, 128)
        self.layers = nn.LSTM(128, 128, num_layers=2, batch_first=True, bidirectional=True)
        self.classes = nn.Linear(256, 5)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        states, _ = self.layers(self.words(ids))
        return self.classes(states.mean(dim=1))


class UNet(nn.Module):
    """Ronneberger's network, from 32 to 512 channels, with batch norms and padding."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256, 512)
        back = list(pairwise(reversed(widths)))
        self.encoders = nn.ModuleList(_convolved_twice(*pair) for pair in pairwise((3, *widths)))
        self.enlargers = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in back)
        self.decoders = nn.ModuleList(_convolved_twice(*pair) for pair in back)
        self.classes = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [self.encoders[0](image)]
        for encoder in self.encoders[1:]:
            levels.append(encoder(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for enlarger, decoder in zip(self.enlargers, self.decoders, strict=True):
            x = decoder(torch.cat([enlarger(x), levels.pop()], dim=1))
        return self.classes(x)


def _convolved_twice(channels: int, filters: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for given in (channels, filters):
        convolution = nn.Conv2d(given, filters, 3, padding=1)
        # From torch's own start the signal dies away, and the biases would hide any error.
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.BatchNorm2d(filters), nn.ReLU()]
    return nn.Sequential(*layers)


def bilstm(path: Path) -> None:
    torch.manual_seed(0)
    _export(BiLstm(), path, "ids", torch.zeros(1, 16, dtype=torch.int64), {1: "length"})


def unet(path: Path) -> None:
    torch.manual_seed(0)
    _export(UNet(), path, "image", torch.zeros(1, 3, 64, 64), {2: "height", 3: "width"})


def _export(
    model: nn.Module, path: Path, name: str, example: torch.Tensor, axes: dict[int, str]
) -> None:
    torch.onnx.export(
        model.eval(),
        (example,),
        path,
        input_names=[name],
        dynamic_axes={name: {0: "batch"} | axes},
        opset_version=18,
        dynamo=False,
    )


def detr(path: Path) -> None:
    """The published weights in transformers' own ResNet, since timm's would need torchvision."""
    import transformers
    from huggingface_hub import hf_hub_download
    from optimum.exporters.onnx import onnx_export_from_model
    from safetensors.torch import load_file

    config = transformers.DetrConfig(
        num_labels=91,
        backbone=None,
        backbone_config=transformers.ResNetConfig(out_features=["stage4"]),
        use_timm_backbone=False,
        use_pretrained_backbone=False,
    )
    model = transformers.DetrForObjectDetection(config).eval()
    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    model.load_state_dict(
        {_without_timm(name): x for name, x in weights.items() if "num_batches" not in name}
    )
    onnx_export_from_model(model, path.parent, task="object-detection", do_validation=False)
    (path.parent / "model.onnx").rename(path)


def _without_timm(name: str) -> str:
    """timm's `layer2.0.bn3` is transformers' `encoder.stages.1.layers.0.layer.2.normalization`."""
    found = re.fullmatch(r"(.*conv_encoder\.model)\.(?:layer(\d)\.(\d)\.)?(\D+)(\d)\.(\w+)", name)
    if not found:
        return name
    backbone, stage, block, kind, number, tensor = found.groups()
    block = f"encoder.stages.{int(stage) - 1}.layers.{block}" if stage else ""
    if kind == "downsample.":
        place, is_convolution = f"{block}.shortcut", number == "0"
    else:
        place = f"{block}.layer.{int(number) - 1}" if block else "embedder.embedder"
        is_convolution = kind == "conv"
    return f"{backbone}.{place}.{'convolution' if is_convolution else 'normalization'}.{tensor}"
