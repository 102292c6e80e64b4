"""Exports the benchmark's models that the Hub does not have as ONNX."""

import torch
import transformers

from benchmarks.common import BUILD


def export(name: str, model: torch.nn.Module, axes: dict[int, str], **example: object) -> None:
    path = BUILD / "models" / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.eval(),
        (),
        path,
        kwargs=example,
        dynamic_shapes=dict.fromkeys(example, axes),
        output_names=["logits"],
        external_data=False,
        verbose=False,
    )


def main() -> None:
    ids = torch.randint(1000, 2000, (2, 9))
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    text = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    export("distilbert", text, {0: "batch", 1: "sequence"}, input_ids=ids, attention_mask=mask)
    for name, repo in {
        "vit": "google/vit-base-patch16-224",
        "resnet": "microsoft/resnet-50",
    }.items():
        vision = transformers.AutoModelForImageClassification.from_pretrained(repo)
        export(name, vision, {0: "batch"}, pixel_values=torch.randn(2, 3, 224, 224))


if __name__ == "__main__":
    main()
