"""Counts in messages."""


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def and_more(total: int, shown: int = 1) -> str:
    """What follows the first few of some things, if there are others."""
    return f" and {total - shown:,} more" if total > shown else ""
