"""Argument types that the commands share."""

import argparse
import re


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, got {text!r}")
    return int(text)


def byte_count(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kKMG])(i?))?B?", text)):
        raise argparse.ArgumentTypeError(f"needs a size such as 4096, 64kB or 1MiB, got {text!r}")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMG".index((prefix or " ").upper()))
