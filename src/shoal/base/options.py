"""Options as the fields of a dataclass, from which both flags and keywords follow.

    @dataclass(frozen=True)
    class AudioOptions(OptionGroup):
        language: Annotated[str | None, Option("CODE", "The language that is spoken.")] = None

That makes `--language CODE` and `language=`. A field with no `Option` holds what a set-up has
found, and is neither. `shoal --help` imports every group, so none may import NumPy or Arrow.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from shoal.errors import InputError


@dataclass(frozen=True)
class Option:
    """A switch is off unless given, whereas a toggle is on, off or left open.

    `read` turns the option's name and a user's value into the field's, or raises `InputError`.
    `read_flag` takes its place where a flag is spelled unlike the keyword, and raises `ValueError`.
    A command never writes over the file that an option of the kind "file" or "file or word" names.
    """

    metavar: str | None
    help: str
    kind: Literal["text", "list", "count", "switch", "toggle", "file", "file or word"] = "text"
    choices: tuple[str, ...] = ()
    most: int | None = None
    read: Callable[[str, Any], Any] | None = None
    read_flag: Callable[[Any], Any] | None = None
    needs_data: bool = True

    @property
    def unset(self) -> bool | None:
        return False if self.kind == "switch" else None

    def is_given(self, value: object) -> bool:
        return bool(value) if self.kind in ("switch", "list") else value is not None

    def value_of(self, name: str, given: Any) -> Any:
        if self.read:
            return self.read(name, given)
        if self.kind == "count":
            check_count(name, given)
        if self.kind in ("switch", "toggle") and given not in (True, False):
            raise InputError(f"{name} is {given!r}", hint="give True or False")
        if self.choices and given not in self.choices:
            hint = f"give {_one_of(list(map(repr, self.choices)))}"
            raise InputError(f"{name} is {given!r}", hint)
        if self.kind == "file":
            return Path(given)
        if self.kind == "file or word":
            return os.fspath(given)
        return str(given) if self.choices else given


@dataclass(frozen=True)
class OptionGroup:
    @classmethod
    def options(cls) -> dict[str, Option]:
        annotated = {each.name: getattr(each.type, "__metadata__", ()) for each in fields(cls)}
        return {name: extras[0] for name, extras in annotated.items() if extras}

    @classmethod
    def given_in(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        own = cls.options().items()
        return {name: arguments[name] for name, each in own if each.is_given(arguments.get(name))}

    @property
    def given(self) -> dict[str, Any]:
        return self.given_in(vars(self))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Those of other groups are passed over."""
        options, given = cls.options(), cls.given_in(keywords)
        return cls(**{name: options[name].value_of(name, value) for name, value in given.items()})

    def with_keywords(self, keywords: Mapping[str, Any]) -> Self:
        """None leaves an option as it is, whereas an empty list or False takes it back."""
        names = [name for name in self.options() if keywords.get(name) is not None]
        given = self.from_keywords(keywords)
        return replace(self, **{name: getattr(given, name) for name in names})

    def files(self) -> dict[str, Path]:
        """By the option that names each."""
        names = [name for name, each in self.options().items() if each.kind.startswith("file")]
        return {name: Path(file) for name in names if (file := getattr(self, name))}

    def with_files(self, files: Mapping[str, Any]) -> Self:
        """The same options, with their `files` in other places."""
        return replace(self, **{name: files[name] for name in self.files() & self.options().keys()})


Group = TypeVar("Group", bound=OptionGroup)


@dataclass(frozen=True)
class Options:
    """The groups of which something is given, one of each class at most."""

    groups: tuple[OptionGroup, ...] = ()

    @classmethod
    def of(cls, *groups: OptionGroup) -> Self:
        return cls(tuple(group for group in groups if group != type(group)()))

    def __contains__(self, kind: type[OptionGroup]) -> bool:
        return any(isinstance(group, kind) for group in self.groups)

    def __getitem__(self, kind: type[Group]) -> Group:
        """A group that is not given has its defaults."""
        return next((group for group in self.groups if isinstance(group, kind)), kind())

    def flags_beyond(self, *names: str) -> list[str]:
        """Those that are given, other than the options of these names."""
        return [flag_of(name) for each in self.groups for name in each.given if name not in names]

    def updated(self, other: "Options") -> Self:
        """With all that the `other` options give in place of what these do."""
        groups = {type(group): group for group in self.groups}
        for group in other.groups:
            groups[type(group)] = replace(self[type(group)], **group.given_in(vars(group)))
        return replace(self, groups=tuple(groups.values()))

    def files(self) -> dict[str, Path]:
        return {name: path for group in self.groups for name, path in group.files().items()}

    def with_files(self, files: Mapping[str, Any]) -> Self:
        return replace(self, groups=tuple(each.with_files(files) for each in self.groups))


NO_OPTIONS = Options()


def check_count(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise InputError(f"{name} is {value!r}", hint="give a whole number from 1 up, or None")


def read_text(name: str, given: Any) -> str:
    if not isinstance(given, str):
        raise InputError(f"{name} is {given!r}", hint="give a string")
    return given


def as_names(given: Any) -> tuple[str, ...]:
    """One name or several. A data frame's columns may be numbers."""
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    return tuple(map(str, [given] if is_one else given))


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _one_of(words: Sequence[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}" if most else last
