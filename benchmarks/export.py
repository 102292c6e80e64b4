"""Exports the benchmark's models that the Hub does not have as ONNX."""

from collections.abc import Sequence

import torch
import transformers

from benchmarks.common import BUILD


def export(
    name: str,
    model: torch.nn.Module,
    axes: dict[int, str],
    outputs: Sequence[str] = ("logits",),
    **example: object,
) -> None:
    path = BUILD / "models" / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.eval(),
        (),
        path,
        kwargs=example,
        dynamic_shapes=dict.fromkeys(example, axes),
        output_names=outputs,
        external_data=False,
        verbose=False,
    )


def export_depthwise() -> None:
    """With random weights, and batch norms that have seen data, so that no value dies away."""
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    for name, config in {
        "mobilenet": transformers.MobileNetV2Config(num_labels=1000),
        "efficientnet": transformers.EfficientNetConfig(num_labels=1000, **b0),
        "convnext": transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1),
    }.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageClassification.from_config(config)
        if name == "efficientnet":  # OpenVINO refuses its own pooling, whose window is too large.
            model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()
                layer.momentum = 1.0
        images = torch.randn(2, 3, 224, 224)
        with torch.no_grad():
            model.train()(images)
        export(name, model, {0: "batch"}, pixel_values=images)


def main() -> None:
    export_depthwise()
    ids = torch.randint(1000, 2000, (2, 9))
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    text = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    axes = {0: "batch", 1: "sequence"}
    export("distilbert", text, axes, input_ids=ids, attention_mask=mask)
    bert = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    outputs = ("last_hidden_state", "pooler_output")
    export("bert", bert, axes, outputs, input_ids=ids, attention_mask=mask)
    for name, repo in {
        "vit": "google/vit-base-patch16-224",
        "resnet": "microsoft/resnet-50",
    }.items():
        vision = transformers.AutoModelForImageClassification.from_pretrained(repo)
        export(name, vision, {0: "batch"}, pixel_values=torch.randn(2, 3, 224, 224))


if __name__ == "__main__":
    main()
