"""Makes `torch.cuda` describe the simulated devices, and lets gloo stand in for NCCL."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist

from simulated_gpu import waits

NAME, CUDNN = "Simulated NVIDIA H100", 92000
library: ctypes.CDLL
_on_wait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda cause: waits.record(cause.decode()))


class Event:
    def __init__(self, *_: object, **__: object) -> None:
        self.time = 0.0

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.time - self.time)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        waits.record("synchronize")


class Stream:
    """All work is done at once, so no stream has anything to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        self.device = torch.device("cuda", library.get_device())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        waits.record("synchronize")


def set_capacity(size: int) -> None:
    """Beyond so many bytes of tensors, the devices are out of memory."""
    library.set_capacity(ctypes.c_int64(size))


@contextmanager
def as_one_kernel() -> Iterator[None]:
    """For the stand-in of a fused kernel, which has neither its temporaries nor its waits."""
    peak, capacity = library.peak_bytes(), library.get_capacity()
    set_capacity(2**62)
    try:
        with waits.recording_into(None), torch.autocast("cuda", enabled=False):
            yield
    finally:
        set_capacity(capacity)
        library.set_peak(ctypes.c_int64(peak))


def install(loaded: ctypes.CDLL) -> None:
    global library
    library = loaded
    for name in ("allocated_bytes", "peak_bytes", "get_capacity"):
        getattr(library, name).restype = ctypes.c_int64
    library.resize_storage.restype = ctypes.c_bool
    with _without_standard_error():  # PyTorch warns that the collectives' kernels are replaced
        library.start(_on_wait)
    # Each is a function of its own, as Dynamo tells them apart by identity.
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
    vars(torch.cuda.nvtx)["range"] = lambda *_: nullcontext()
    vars(torch.backends.cudnn)["version"] = lambda: CUDNN
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
    _resize_device_storage()
    _take_gloo_for_nccl()


def _cuda_functions() -> dict[str, Any]:
    generators: list[Any] = [torch.Generator(f"cuda:{index}") for index in range(2)]
    for index, generator in enumerate(generators):
        library.set_default_generator(index, ctypes.c_void_p(generator._cdata))
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "device_count": lambda: len(generators),
        "current_device": lambda: library.get_device(),
        "set_device": lambda device: library.set_device(_index(device)),
        "_exchange_device": lambda index: _exchange(index),
        "_maybe_exchange_device": lambda index: _exchange(index),
        "get_device_properties": lambda device=None: _properties(),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: waits.record("synchronize"),
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: nullcontext(),
        "current_stream": lambda device=None: Stream(),
        "default_stream": lambda device=None: Stream(),
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: library.allocated_bytes(),
        "memory_reserved": lambda device=None: library.allocated_bytes(),
        "max_memory_allocated": lambda device=None: library.peak_bytes(),
        "max_memory_reserved": lambda device=None: library.peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: library.set_peak(ctypes.c_int64(0)),
        "mem_get_info": lambda device=None: _free_and_total(),
        "default_generators": generators,
        "manual_seed": lambda seed: generators[_index(None)].manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
        "get_rng_state": lambda device=None: generators[_index(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[_index(device)].set_state(state),
    }


def _index(device: torch.device | str | int | None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return int(library.get_device() if index is None else index)


def _exchange(index: int) -> int:
    before: int = library.get_device()
    library.set_device(before if index < 0 else index)
    return before


def _properties() -> SimpleNamespace:
    total = library.get_capacity()
    return SimpleNamespace(
        name=NAME, major=9, minor=0, multi_processor_count=132, total_memory=total
    )


def _free_and_total() -> tuple[int, int]:
    return library.get_capacity() - library.allocated_bytes(), library.get_capacity()


def _resize_device_storage() -> None:
    resize_on_host: Callable[..., Any] = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        if not library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return storage

    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]


def _take_gloo_for_nccl() -> None:
    init_process_group = dist.init_process_group

    def with_gloo(backend: str, device_id: object = None, **options: Any) -> None:
        init_process_group("gloo" if "nccl" in backend else backend, **options)

    dist.init_process_group = with_gloo  # type: ignore[assignment]


@contextmanager
def _without_standard_error() -> Iterator[None]:
    with os.fdopen(os.dup(2), "w") as kept, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)
