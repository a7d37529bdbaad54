"""Audio files, read with soundfile and resampled with soxr."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.core.extras import import_extra
from fairseq_ext.core.watch import unnoted

#: A file's path or its bytes. A file within a zip file is ``PATH:OFFSET:LENGTH``.
AudioFile = str | bytes

_IN_ARCHIVE = re.compile(r"(.*):(\d+):(\d+)", re.DOTALL)
#: libsndfile's note on a WAV, AIFF or AU file with fewer samples than its header says.
_SHORT_DATA = re.compile(r"\b(?:data|SSND|Data Size) +: (\d+) \(should be (\d+)\)")
#: A program that writes to a pipe cannot know the size, and puts one above this.
_UNKNOWN_SIZE = 0x7FFF0000
#: These formats have checksums, so decoding a whole file shows any damage.
_WITH_CHECKSUMS = "FLAC", "OGG"
_FRAMES_AT_ONCE = 1 << 20
#: The length of an MP3 without an index is estimated, and may be off by this share.
_MP3_ERROR = 0.01
_MP3_TAG_BYTES = 4096


def audio_library(name: str) -> ModuleType:
    return import_extra(name, "audio", needed_by="audio")


class Header(NamedTuple):
    """A file's sample rate and its length. A frame has a sample of each channel."""

    rate: int
    #: The frames that the file says it has, and those that can be decoded.
    stated: int
    frames: int


def name_of(file: AudioFile) -> str:
    return file if isinstance(file, str) else f"its audio of {len(file):,} bytes"


def path_on_disk(path: str) -> str:
    """Return a file's path or, if it lies in a zip file, that one's."""
    found = _IN_ARCHIVE.fullmatch(path)
    return found[1] if found else path


@unnoted()  # A run's journal lists the table, and not a million clips.
def _raw(file: AudioFile) -> io.FileIO | io.BytesIO:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    found = _IN_ARCHIVE.fullmatch(file)
    if found is None:
        return io.FileIO(file)
    with open(found[1], "rb") as archive:
        archive.seek(int(found[2]))
        return io.BytesIO(archive.read(int(found[3])))


@contextlib.contextmanager
def _opened(file: AudioFile) -> Iterator[Any]:
    """Yield a ``SoundFile``. Raise ``FileNotFoundError`` or ``ValueError`` if bad."""
    soundfile = audio_library("soundfile")
    try:
        is_path = isinstance(file, str) and not _IN_ARCHIVE.fullmatch(file)
        try:
            with soundfile.SoundFile(file if is_path else _raw(file)) as sound:
                yield sound
        except (soundfile.LibsndfileError, TypeError) as error:  # Or it has no header.
            _raw(file).close()  # libsndfile calls a missing file a "system error".
            cause = getattr(error, "error_string", str(error)).rstrip(".")
            raise ValueError(
                f"{name_of(file)} is damaged, or in no format that soundfile reads "
                f"({cause})"
            ) from None
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{name_of(file)} is missing") from None
    except IsADirectoryError:
        raise ValueError(f"{name_of(file)} is a folder") from None


def checked_header(file: AudioFile) -> Header:
    """Return a file's header, having made sure that its audio is there to the end."""
    with _opened(file) as sound:
        header = Header(sound.samplerate, sound.frames, sound.frames)
        if not header.frames:
            return header
        if sound.format == "MP3":
            return header._replace(frames=_mp3_frames(file, sound))
        is_whole = _decodes_whole if sound.format in _WITH_CHECKSUMS else _reaches_end
        if _is_cut_short(sound.extra_info) or not is_whole(sound):
            raise ValueError(f"{name_of(file)} is damaged: part of it is missing")
    return header


def _is_cut_short(notes: str) -> bool:
    """libsndfile takes most files that end early for shorter ones."""
    sizes = _SHORT_DATA.search(notes)
    lacks_samples = sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE
    return bool(lacks_samples) or "lacks an end-of-stream bit" in notes


def _reaches_end(sound: Any) -> bool:
    start = sound.seek(sound.frames - 1) if sound.seekable() else 0
    return bool(start + len(sound.read(sound.frames - start, "int16")) == sound.frames)


def _decodes_whole(sound: Any) -> bool:
    # soundfile seeks after each read, which would hide the loss of an Ogg's page.
    sound.seekable = lambda: False
    for start in range(0, sound.frames, _FRAMES_AT_ONCE):
        frames = min(_FRAMES_AT_ONCE, sound.frames - start)
        if len(sound.read(frames, "int16")) < frames:
            return False
    return True


def _mp3_frames(file: AudioFile, sound: Any) -> int:
    frames = sound.frames
    is_longer = False
    if _reaches_end(sound):
        is_longer = _goes_on_after_its_end(file)
    else:
        sound.seek(0)
        frames = len(sound.read(dtype="int16"))
    if is_longer or frames < (1 - _MP3_ERROR) * sound.frames:
        raise ValueError(
            f"{name_of(file)} is cut short, or is an MP3 that does not state its true "
            "length"
        )
    return int(frames)


def _goes_on_after_its_end(file: AudioFile) -> bool:
    """libsndfile stops at an MP3's estimated length, even if most is yet to come."""
    soundfile = audio_library("soundfile")
    with _raw(file) as raw:
        # libsndfile reads a descriptor by itself, with no calls back into Python.
        source = os.dup(raw.fileno()) if isinstance(raw, io.FileIO) else raw
        # One that begins with padding is known as an MP3 only by its name.
        with contextlib.suppress(soundfile.LibsndfileError):
            with soundfile.SoundFile(source) as sound:
                _reaches_end(sound)
                read = raw.tell()
            unread = raw.seek(0, os.SEEK_END) - read
            return unread > _MP3_TAG_BYTES + _MP3_ERROR * read
    return False


def read_stretch(file: AudioFile, start: int, frames: int) -> tuple[np.ndarray, Header]:
    """Decode so many frames, or with -1 all, as float32 and in one channel."""
    with _opened(file) as sound:
        if start and sound.seekable():
            sound.seek(min(start, sound.frames))
        elif start:  # As with GSM.
            sound.read(start, "int16")
        # Having libsndfile make floats of 16-bit samples would double the time.
        dtype, peak = ("int16", 2**15) if sound.subtype == "PCM_16" else ("float32", 1)
        samples = sound.read(sound.frames if frames < 0 else frames, dtype)
        header = Header(sound.samplerate, sound.frames, sound.frames)
    if samples.ndim > 1:
        channels = samples.shape[1]
        samples = samples @ np.full(channels, 1 / channels, np.float32)
    return samples * np.float32(1 / peak), header


def holds_features(path: str) -> bool:
    """Say whether a file is NumPy's, and so holds features and no audio."""
    if not _IN_ARCHIVE.fullmatch(path):
        return path.endswith(".npy")
    with _raw(path) as raw:
        return raw.read(6) == b"\x93NUMPY"


def resampled_length(frames: Any, rate: Any, new_rate: int) -> Any:
    """Return the nearest whole number of samples at another rate. Takes arrays too."""
    return (2 * frames * new_rate + rate) // (2 * rate)


@dataclass(frozen=True)
class Sound:
    """Decoded audio that has yet to be resampled.

    A change of the rate and one of the speed then take a single pass.
    """

    samples: np.ndarray
    #: How many of ``samples`` go to each sample of the waveform.
    step: float
    length: int

    @classmethod
    def at_rate(cls, samples: np.ndarray, rate: int, new_rate: int) -> Sound:
        length = resampled_length(len(samples), rate, new_rate)
        return cls(samples, rate / new_rate, length)

    @classmethod
    def of(cls, waveform: np.ndarray) -> Sound:
        return cls(waveform, 1, len(waveform))

    @classmethod
    def read(cls, file: AudioFile, rate: int) -> Sound:
        samples, header = read_stretch(file, 0, -1)
        return cls.at_rate(samples, header.rate, rate)

    def waveform(self) -> np.ndarray:
        """Return exactly ``length`` samples. Rounding may have left one too few."""
        found = self.samples
        if self.step != 1:
            found = audio_library("soxr").resample(found, self.step, 1)
        if len(found) < self.length:
            return np.pad(found, (0, self.length - len(found)))
        return found[: self.length]
