"""HTML as a tree, in which a string can only ever be text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from shoal.inspection.wording import visible

Child = Element | str | None


def tag(name: str, /, *children: Child | Iterable[Child], **attributes: object) -> Element:
    """`name` may end in classes, as in `div.step.linear`. Children that are None are left out."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    element = Element(name, {key: visible(str(value)) for key, value in attributes.items()})
    for group in children:
        for child in [group] if isinstance(group, Child) else group:
            if isinstance(child, Element):
                element.append(child)
            elif child and len(element):
                element[-1].tail = (element[-1].tail or "") + visible(child)
            elif child:
                element.text = (element.text or "") + visible(child)
    return element
