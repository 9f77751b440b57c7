"""Explains what a file is when it was named as weights but is something else."""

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
    """Recognise a file by its first bytes, as it may have any name."""
    try:
        with path.open("rb") as file:
            start = file.read(32).lower()
    except OSError:
        return  # the caller reports this when it reads the file
    if not start:
        raise UsageError(f"{path} is empty; copy or download it again")
    for magic, description in _BY_FIRST_BYTES.items():
        if start.startswith(magic):
            raise UsageError(f"{path} is {description}")


def refuse_gguf_in(folder: Path) -> None:
    """Name a GGUF file as the reason why no weights were found in `folder`."""
    if files := sorted(folder.glob("*.gguf")):
        raise UsageError(f"{files[0]} is {_GGUF}")
