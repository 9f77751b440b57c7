"""Says what a file is, when it has been named as weights and cannot be read."""

from pathlib import Path

from fvtrain import UsageError

_GGUF = "a GGUF file, which fvtrain does not read; use the model's .safetensors, in bf16 or fp8"
_WEB_PAGE = "a web page, and not the file that the page is about; download that with `hf download`"
_BY_FIRST_BYTES = {
    b"gguf": _GGUF,
    b"version https://git-lfs": "a Git LFS pointer; get the weights with `git lfs pull`",
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
}


def refuse_other_formats(path: Path) -> None:
    """By its content, as a file may have any name."""
    try:
        with path.open("rb") as file:
            start = file.read(32).lower()
    except OSError:
        return  # whoever reads it says why that fails
    if not start:
        raise UsageError(f"{path} is empty; copy or download it again")
    for magic, description in _BY_FIRST_BYTES.items():
        if start.startswith(magic):
            raise UsageError(f"{path} is {description}")


def refuse_gguf_in(folder: Path) -> None:
    """For a folder in which no weights were found."""
    if found := sorted(folder.glob("*.gguf")):
        raise UsageError(f"{found[0]} is {_GGUF}")
