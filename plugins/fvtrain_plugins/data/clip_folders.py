"""Pairs the files of a folder with the captions beside them, and accounts for the rest."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.data.media_files import VIDEO_SUFFIXES, is_folder, is_media, is_picture
from fvtrain_plugins.data.parts import WHOLE, Part
from fvtrain_plugins.data.prompt_files import tidy
from fvtrain_plugins.data.tables import TABLE_SUFFIXES, read_text

CAPTION_SUFFIXES = (".txt", ".TXT", ".caption")
NO_CLIP = "it is a caption with no clip"
NOT_CAPTIONS = ("readme", "license", "licence", "notice")


@dataclass(frozen=True, slots=True)
class Item:
    caption: str
    video: Path | None = None  # or a still, or a folder of frames
    name: str = ""
    problem: str = ""  # why it is no sample
    written: str = field(default="", compare=False)  # the caption before it was tidied
    part: Part = WHOLE
    mask: Path | None = None  # white where the loss counts. The clip itself stands for its alpha
    controls: tuple[Path, ...] = ()  # a file for each of the model's, in their order


def captioned(caption: str, video: Path, name: str, part: Part = WHOLE) -> Item:
    return Item(tidy(caption), video, name, written=caption.strip(), part=part)


def with_caption_file(video: Path, name: str) -> Item:
    stems = [video.name] if is_folder(video) else [video.name, video.stem]
    names = [stem + suffix for stem in stems for suffix in CAPTION_SUFFIXES]
    caption_file = first_file(video.parent, names)
    try:
        return captioned(read_text(caption_file) if caption_file else "", video, name)
    except (UsageError, OSError) as error:
        return Item("", video, name, f"its caption cannot be read: {error}")


def first_file(folder: Path, names: Iterable[str]) -> Path | None:
    paths = (folder / name for name in names)
    return next((path for path in paths if os.access(path, os.F_OK) and path.is_file()), None)


def items_among(files: Sequence[Path], folder: Path) -> list[Item]:
    """Return the clips and stills among a folder's `files`, and any caption that has none."""
    captions = {path.with_suffix(""): path for path in files if path.suffix in CAPTION_SUFFIXES}
    frame_folders = _folders_of_frames(files, captions)
    by_stem: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if path.parent not in frame_folders:
            by_stem[path.with_suffix("")].append(path)
    problems = dict.fromkeys(frame_folders, "")
    for stem, paths in by_stem.items():
        problems |= _media_with_one_stem(paths, stem in captions, captions)
    if problems:
        named = {*problems, *(path.with_suffix("") for path in problems)}
        for stem, path in captions.items():
            if stem not in named and stem.name.lower() not in NOT_CAPTIONS:
                problems[path] = NO_CLIP
    items = []
    for path, problem in sorted(problems.items()):
        name = path.relative_to(folder).as_posix()
        if problem == NO_CLIP:
            items.append(Item("", path, name, problem))
        else:
            item = with_caption_file(path, name)
            items.append(replace(item, caption="", problem=problem) if problem else item)
    return items


def unlisted(files: Sequence[Path], items: Sequence[Item]) -> Iterator[Path]:
    """Yield the files that a listing leaves out, of the kinds it names: clips, stills or both."""
    named = {Path(os.path.realpath(item.video)) for item in items if item.video}
    kinds = {is_picture(path) for path in named if is_media(path)}
    for path in files:
        if is_media(path) and is_picture(path) in kinds:
            real = Path(os.path.realpath(path))
            if real not in named and real.parent not in named:
                yield path


def _folders_of_frames(files: Sequence[Path], captions: dict[Path, Path]) -> set[Path]:
    """Return the folders with a caption beside them, and only pictures within them."""
    others = {path.parent for path in files if _is_video(path) or path.suffix in CAPTION_SUFFIXES}
    videos = {path.with_suffix("") for path in files if _is_video(path)}  # whose frames they are
    return {path.parent for path in files if is_picture(path)} & captions.keys() - others - videos


def _media_with_one_stem(
    paths: list[Path], has_caption: bool, captions: dict[Path, Path]
) -> dict[Path, str]:
    """Map each to any reason to skip it. A file of unknown kind counts if it has a caption."""
    known = [path for path in paths if is_media(path)]
    texts = (*CAPTION_SUFFIXES, *TABLE_SUFFIXES, "")
    unknown = [path for path in paths if path not in known and path.suffix not in texts]
    problems = dict.fromkeys(known, "")
    problems |= {path: "" for path in unknown if path in captions or (has_caption and not known)}
    videos = sorted(filter(_is_video, known), key=is_picture)  # a GIF beside a video is a preview
    for path in filter(is_picture, known):
        if videos and path != videos[0] and path not in captions:
            problems[path] = f"it is a clip's thumbnail: the caption is that of {videos[0].name}"
    return problems


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES
