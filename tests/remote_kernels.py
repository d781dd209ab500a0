"""Runs ops on torch tensors with their kernels in another process, which may be an emulated CPU.

A request to tests/toolchains/server.c is a library, a symbol, regions of memory, and one item's words,
each as a region's number (or -1) and an offset. The reply is a status, a message and the regions.
"""

import ctypes
import struct

from opkiln.builders import CPUOpBuilder

import opkiln
from opkiln._adapters.torch import TorchAdapter
from opkiln._build.obtain import obtain
from opkiln._runtime import kernel_call
from opkiln._runtime.library import BAD_DATA, ZEROS, Launcher, Library

_REPLY = struct.Struct("=q256s")


def _counted(data):
    return struct.pack("=q", len(data)) + data


class RemoteLauncher(Launcher):
    """An item holds bare addresses, so this watches where layouts and tensors lie to know their extent."""

    def __init__(self, server, patch):
        self._server = server
        self._layouts = [ZEROS]
        self._storages = []
        make_layout, addresses = kernel_call.make_layout, TorchAdapter()._addresses

        def watched_layout(*args):
            self._layouts.append(make_layout(*args))
            return self._layouts[-1]

        def watched_addresses(_, tensors):
            self._storages += [tensor.untyped_storage() for tensor in tensors]
            return addresses(tensors)

        patch.setattr(kernel_call, "make_layout", watched_layout)
        patch.setattr(TorchAdapter, "_addresses", watched_addresses)

    def launch(self, function, count, items):
        assert count.value == 1, "lists are not shipped"
        words = struct.unpack(f"={len(items) // 8}q", items)
        sizes = {storage.data_ptr(): storage.nbytes() for storage in self._storages}
        sizes |= {ctypes.addressof(a): ctypes.sizeof(a) for a in self._layouts if ctypes.addressof(a) in words}
        regions = list(sizes.items())

        def relative(word):
            inside = ((n, word - start) for n, (start, size) in enumerate(regions) if 0 <= word - start < size)
            return struct.pack("=2q", *next(inside, (-1, word)))

        request = [_counted(name.encode()) for name in function.call]
        request += [struct.pack("=q", len(regions)), *(_counted(ctypes.string_at(*each)) for each in regions)]
        request += [struct.pack("=q", len(words)), *map(relative, words)]
        self._server.stdin.write(b"".join(request))
        self._server.stdin.flush()
        status, message = _REPLY.unpack(self._receive(_REPLY.size))
        for start, size in regions:
            ctypes.memmove(start, self._receive(size), size)
        self._storages = []
        if status == BAD_DATA:
            raise opkiln.DataError(message.rstrip(b"\0").decode())
        assert status == 0, message

    def _receive(self, size):
        data = self._server.stdout.read(size)
        assert len(data) == size, f"the kernel's process ended with {self._server.wait()}"
        return data


class _RemoteLibrary(Library):
    def __init__(self, recipe):
        self.entry = obtain(recipe)
        self.handle = self

    def __getattr__(self, symbol):
        return str(self.entry.library), symbol


class RemoteBuilder(CPUOpBuilder):
    def __init__(self, op, target, launcher):
        super().__init__(op, target)
        self._remote = launcher

    def _library(self, op, variant, verbose=False):
        return variant and _RemoteLibrary(self._recipe(op, variant))

    def _launcher(self, adapter, device):
        return self._remote
