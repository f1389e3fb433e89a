"""Turning lists of files into batches of bytes on the device, ahead of their use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from . import fast_jpeg
from .folders import Listing
from .pictures import CentreCrop, RandomCrop, UnreadablePicture, load_crop

NO_LABEL = -100
"""Marks a row that counts towards neither the loss nor the accuracy."""

_MOST_PROCESSES = 16


class Batch(NamedTuple):
    """Decoded pictures and their labels."""

    pixels: torch.Tensor
    """Bytes, shaped (picture, row, column, colour)."""
    labels: torch.Tensor


class Request(NamedTuple):
    """All that a loader process needs for one batch, so that it holds no list of files."""

    paths: list[str]
    labels: list[int]
    indices: Sequence[int]
    crop: RandomCrop | CentreCrop


def request_for(listing: Listing, indices: Sequence[int], crop: RandomCrop | CentreCrop) -> Request:
    folder = f"{listing.folder}{os.sep}"
    paths = [folder + listing.names[index] for index in indices]
    return Request(paths, [listing.labels[index] for index in indices], indices, crop)


def default_processes(cores: int, device: torch.device) -> int:
    """How many loader processes suit a worker that has `cores` to itself."""
    spare = cores - 1 if device.type == "cuda" else cores // 4
    return min(spare, _MOST_PROCESSES)


class Loader:
    """One set of processes for the whole run: every phase, training and validation alike."""

    def __init__(self, processes: int, device: torch.device) -> None:
        self._device = device
        self._copy_stream = None
        if device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._named: set[str] = set()
        self._queue = _Queue()
        self._decoded = DataLoader(
            _Decoder(),
            batch_size=None,
            sampler=self._queue,
            num_workers=processes,
            persistent_workers=processes > 0,
            pin_memory=device.type == "cuda",
        )

    def load(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yield one batch a request, in order. A new call abandons the previous one."""
        self._queue.requests = requests
        for batch, problems in self._decoded:
            self._name_once(problems)
            yield self._on_device(batch)

    def _name_once(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if problem not in self._named:
                self._named.add(problem)
                sys.stderr.write(f"warning: skipping {problem}\n")

    def _on_device(self, batch: Batch) -> Batch:
        """Copy on a stream of its own, while the device still works on earlier batches."""
        if self._copy_stream is None:
            return batch
        with torch.cuda.stream(self._copy_stream):
            copy = Batch(*(tensor.to(self._device, non_blocking=True) for tensor in batch))
        compute_stream = torch.cuda.current_stream()
        compute_stream.wait_stream(self._copy_stream)
        for tensor in copy:
            tensor.record_stream(compute_stream)
        return copy


def decode(request: Request) -> tuple[Batch, list[str]]:
    """Return the batch, and a description of each picture that could not be read.

    An unreadable picture's row repeats a good one under NO_LABEL: a new batch size would make
    the GPU tune its kernels again. With no good picture, the batch is empty.
    """
    width, height = request.crop.shape
    pixels = np.empty((len(request.paths), height, width, 3), dtype=np.uint8)
    labels = np.array(request.labels, dtype=np.int64)
    problems = []
    for row, (path, index) in enumerate(zip(request.paths, request.indices)):
        try:
            pixels[row] = _pixels(path, request.crop, index)
        except UnreadablePicture as problem:
            problems.append(str(problem))
            labels[row] = NO_LABEL
    if len(problems) == len(labels):
        pixels, labels = pixels[:0], labels[:0]
    elif problems:
        good_rows = np.flatnonzero(labels != NO_LABEL)
        pixels[labels == NO_LABEL] = pixels[np.resize(good_rows, len(problems))]
    return Batch(torch.from_numpy(pixels), torch.from_numpy(labels)), problems


def _pixels(path: str, crop: RandomCrop | CentreCrop, index: int) -> np.ndarray[Any, Any]:
    """Validation always uses Pillow, so that a score does not depend on what is installed."""
    if fast_jpeg.IS_AVAILABLE and isinstance(crop, RandomCrop):
        pixels = fast_jpeg.load_crop(path, crop, index)
        if pixels is not None:
            return pixels.numpy()
    return np.asarray(load_crop(path, crop, index))


class _Decoder(Dataset[Any]):
    def __getitem__(self, request: Request) -> tuple[Batch, list[str]]:
        return decode(request)


class _Queue:
    """A sampler whose content can change while the loader's processes live on."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)
