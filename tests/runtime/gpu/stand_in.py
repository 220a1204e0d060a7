"""Runs qcc through the real cuda-bindings, over a `libcuda.so.1` that calls `FakeBindings`.

    python -m tests.runtime.gpu.stand_in LIBRARY

So every argument has to pass the bindings' own conversions, and arrives as the driver would get it.
"""

import ctypes
import gc
import sys
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint
from ctypes import c_uint64 as word
from types import SimpleNamespace

import numpy as np

import qcc
from qcc import simulator
from tests.support.gpu import FakeBindings, fake_torch

SOURCE = """
void *(*resolve)(const char *);
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *how) {
  *found = resolve(name);
  if (how) *how = !*found;
  return 0;
}
"""
HANDLE = object()
"""It stands for an object of the fake, which goes through C as a number."""

# The type of the result, which comes back through the first pointer or the last, and the arguments.
FIRST = {
    "CtxGetCurrent": (word,), "CtxGetDevice": (c_int,), "CtxPopCurrent": (word,),
    "DeviceGet": (c_int, c_int), "DevicePrimaryCtxRetain": (word, c_int), "MemAlloc": (word, word),
    "ModuleGetFunction": (HANDLE, HANDLE, c_char_p), "StreamCreate": (word, c_uint),
    "GraphInstantiateWithFlags": (HANDLE, HANDLE, word), "ModuleLoadData": (HANDLE, c_char_p),
    "DeviceGetAttribute": (c_int, c_int, c_int), "EventElapsedTime": (c_float, HANDLE, HANDLE),
}  # fmt: skip
LAST = {
    "CtxGetId": (word, word), "StreamIsCapturing": (c_int, word),
    "StreamEndCapture": (HANDLE, word),
}  # fmt: skip
PLAIN = {
    "Init": (c_uint,), "CtxPushCurrent": (word,), "CtxSynchronize": (), "MemFree": (word,),
    "MemcpyHtoD": (word,) * 3, "MemcpyDtoH": (word,) * 3, "ModuleUnload": (HANDLE,),
    "MemsetD8Async": (word, ctypes.c_ubyte, word, word), "StreamDestroy": (word,),
    "StreamSynchronize": (word,), "StreamBeginCapture": (word, c_int), "GraphDestroy": (HANDLE,),
    "GraphExecDestroy": (HANDLE,), "GraphLaunch": (HANDLE, word),
    "FuncSetAttribute": (HANDLE, c_int, c_int), "LaunchKernelEx": (word, HANDLE, word, word),
    "LaunchKernel": (HANDLE, *[c_uint] * 7, word, word, word),
    "TensorMapEncodeTiled": (word, c_int, c_uint, *[word] * 5, *[c_int] * 4),
}  # fmt: skip


class Config(ctypes.Structure):
    _fields_ = (("shape", c_uint * 7), ("stream", word), ("attributes", word), ("count", c_uint))


class Driver(FakeBindings):
    """Takes C's numbers and structures where `FakeBindings` takes the bindings' objects."""

    def _DeviceGetAttribute(self, attribute, device):
        return super()._DeviceGetAttribute(self.real.CUdevice_attribute(attribute), device)

    def _FuncSetAttribute(self, function, attribute, value):
        super()._FuncSetAttribute(function, self.real.CUfunction_attribute(attribute), value)

    def _ModuleLoadData(self, image):
        return super()._ModuleLoadData(image + b"\0")

    _GraphInstantiateWithFlags = FakeBindings._GraphInstantiate

    def _LaunchKernelEx(self, address, function, parameters, extra):
        config = Config.from_address(address)
        kind, _, is_allowed = (c_int * 3).from_address(config.attributes)
        assert (config.count, kind, is_allowed) == (1, 6, 1)
        rest = config.stream, parameters, extra
        self._LaunchKernel(function, *config.shape, *rest, dependent=True)
        self.dependents += 1

    def _TensorMapEncodeTiled(self, target, kind, rank, address, sizes, strides, box, *rest):
        lists = (word * rank, sizes), (word * (rank - 1), strides), (c_uint * rank, box)
        lists = (list(type_.from_address(at)) for type_, at in lists)
        encoded = simulator.TensorMap(address, 2**kind, *lists, [0, 32, 64, 128][rest[2]]).encoded()
        ctypes.memmove(target, encoded, len(encoded))


def install(path, fake):
    """Returns what must stay alive."""
    objects, callbacks = [None], {}

    def callback(name):
        result, *types = FIRST.get(name) or LAST.get(name) or (None, *PLAIN[name])

        def call(*values):
            values = list(values)
            pointer = result and values.pop(0 if name in FIRST else -1)
            arguments = (
                objects[v] if t is HANDLE else v for v, t in zip(values, types, strict=True)
            )
            try:
                answer = getattr(type(fake), f"_{name}")(fake, *arguments)
            except Exception:
                traceback.print_exc()
                return 999
            if result is HANDLE:
                objects.append(answer)
                word.from_address(pointer).value = len(objects) - 1
            elif result:
                result.from_address(pointer).value = int(answer or 0)
            return 0

        inputs = [word if type_ is HANDLE else type_ for type_ in types]
        inputs.insert(0 if name in FIRST else len(inputs), word) if result else None
        return ctypes.CFUNCTYPE(c_int, *inputs)(call)

    def resolve(symbol):
        name = symbol.decode().removeprefix("cu")
        if name in FIRST | LAST | PLAIN:
            return ctypes.cast(callbacks.setdefault(name, callback(name)), ctypes.c_void_p).value
        return None

    resolver, library = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(resolve), ctypes.CDLL(path)
    word.in_dll(library, "resolve").value = ctypes.cast(resolver, ctypes.c_void_p).value
    return SimpleNamespace(resolver=resolver, library=library)


def main(fake):
    random = np.random.default_rng(0)
    x, w, v = (random.integers(-9, 9, s, "i1") for s in ((2, 2048), (2048, 128), (128, 24)))
    expected = (x.astype("i4") @ w).astype("i1").astype("i4") @ v
    sys.modules["torch"] = torch = fake_torch(fake.memory)
    tensor = torch.Tensor(x.shape, "torch.int8").set(x)
    for schedule in None, qcc.Schedule({"*": {"wide": {"atom": "wgmma.n128.s8"}}}):
        program = qcc.compile(
            lambda x: (x @ w).astype("i1") @ v, x, target="cuda", schedule=schedule
        )
        for result in program(x), program(tensor).get(), program.capture(tensor).replay().get():
            np.testing.assert_array_equal(result, expected)
    assert program.target == "sm_90a" and fake.dependents == 3
    del program
    gc.collect()
    print("passed", len(fake.live))


if __name__ == "__main__":
    driver = Driver()
    driver.dependents, kept = 0, install(sys.argv[1], driver)
    main(driver)
