"""Convolutional networks in float32, measured as the other single calls are."""

from benchmarks.calls import compare, images, table
from benchmarks.common import BUILD


def main() -> None:
    table("Convolutional networks")
    for name, file, batch in [
        ("ResNet-50", "resnet", 1),
        ("ResNet-50", "resnet", 8),
        ("MobileNetV2", "mobilenet", 1),
        ("MobileNetV2", "mobilenet", 8),
        ("EfficientNet", "efficientnet", 1),
        ("ConvNeXt-T", "convnext", 1),
    ]:
        compare(f"{name}, batch {batch}", BUILD / f"models/{file}.onnx", images(batch))


if __name__ == "__main__":
    main()
