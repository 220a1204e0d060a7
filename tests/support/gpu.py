"""NVIDIA's assembler, and a CUDA driver whose GPU is the simulator."""

import ctypes
import re
import subprocess
from contextlib import suppress
from functools import partial
from importlib.metadata import files
from types import SimpleNamespace

import numpy as np

import qcc
from qcc import simulator

GPUS = ["sm_80", "sm_90a"]


def simulated(function, *inputs, target="sm_90a", **options):
    return qcc.compile(function, *inputs, target=target, simulate=True, **options)


def tool(package, name):
    return next(file.locate() for file in files(package) if file.name == name)


def assemble(program, folder):
    """ptxas's report for each kernel, and each kernel's SASS as a list of lines."""
    program.export(folder / "k.ptx", program.name)
    command = [
        tool("nvidia-cuda-nvcc", "ptxas"),
        "-v",
        f"-arch={program.target}",
        "k.ptx",
        "-o",
        "k.cubin",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pattern = (
        r"properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill.*?Used (\d+) registers"
    )
    reports = {
        name: SimpleNamespace(spills=int(spills), registers=int(registers), log=done.stderr)
        for name, spills, registers in re.findall(pattern, done.stderr, re.S)
    }
    command = [tool("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", "k.cubin"]
    listing = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.M)[1:]
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        reports[name].sass = text
    return reports


def opcodes(sass):
    return re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", sass)


def loops(sass):
    found = re.finditer(r"(?=^(\.L_x_\d+):(.*?BRA) `\(\1\))", sass, re.S | re.M)
    return [opcodes(match[2]) for match in found]


def main_loop(sass):
    """The opcodes of the loop that both copies and multiplies."""
    busy = [
        ops
        for ops in loops(sass)
        if any("IMMA" in op for op in ops) and any("LDGSTS" in op for op in ops)
    ]
    return min(busy, key=len)


class FakeBindings:
    """As much of `cuda.bindings.driver` as qcc calls, as strict as the driver's manual says."""

    def __init__(self, capabilities=((9, 0),)):
        from cuda.bindings import driver

        self.CUresult, self.real = driver.CUresult, driver
        self.capabilities, self.memory = capabilities, simulator.Memory()
        self.stack, self.live, self.launches, self.failures = [], {}, [], {}
        self.captures, self.clock, self.graphs, self.copied = {}, 0, 0, 0
        self.limits = {True: (132, 227 * 1024), False: (108, 99 * 1024)}

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if name.startswith(("CU", "cuuint")):
            return real
        implementation = getattr(type(self), f"_{name[2:]}")

        def call(*arguments):
            if name in self.failures:
                return getattr(self.CUresult, self.failures[name]), None
            if not self.stack and name.startswith(
                ("cuMem", "cuModule", "cuLaunch", "cuCtxGetD", "cuCtxSy")
            ):
                return self.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
            result = implementation(self, *arguments)
            return (
                (result,)
                if isinstance(result, self.CUresult)
                else (self.CUresult.CUDA_SUCCESS, result)
            )

        return call

    def _Init(self, flags):
        return None if self.capabilities else self.CUresult.CUDA_ERROR_NO_DEVICE

    def _DeviceGet(self, ordinal):
        return ordinal

    def _DeviceGetAttribute(self, attribute, device):
        if "CAPABILITY" in attribute.name:
            return self.capabilities[device]["MINOR" in attribute.name]
        processors, shared = self.limits[self.capabilities[device][0] == 9]
        return processors if "MULTIPROCESSOR_COUNT" in attribute.name else shared

    def _DevicePrimaryCtxRetain(self, device):
        return 100 + device

    def _CtxGetCurrent(self):
        return self.stack[-1] if self.stack else 0

    def _CtxGetDevice(self):
        return self.stack[-1] % 100

    def _CtxGetId(self, context):
        return context or (self.stack[-1] if self.stack else None)

    def _CtxPushCurrent(self, context):
        self.stack.append(context)

    def _CtxPopCurrent(self):
        return self.stack.pop()

    def _CtxSynchronize(self):
        assert not self.captures

    def _StreamSynchronize(self, stream):
        assert stream not in self.captures

    def _StreamCreate(self, flags):
        return 9000

    def _StreamDestroy(self, stream):
        assert stream not in self.captures

    def _StreamIsCapturing(self, stream):
        return self.real.CUstreamCaptureStatus(int(stream in self.captures))

    def _StreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def _StreamEndCapture(self, stream):
        return self.captures.pop(stream)

    def _GraphInstantiate(self, graph, flags):
        self.graphs += 1
        return list(graph)

    def _GraphDestroy(self, graph):
        graph.clear()

    _GraphExecDestroy = _GraphDestroy

    def _GraphLaunch(self, graph, stream):
        for launch in graph:
            launch()

    def _EventCreate(self, flags):
        return SimpleNamespace()

    def _EventDestroy(self, event):
        pass

    def _EventRecord(self, event, stream):
        event.time = self.clock

    def _EventElapsedTime(self, start, end):
        """Each launch or copy takes a millisecond."""
        return end.time - start.time

    def _MemcpyDtoDAsync(self, target, source, size, stream):
        for start in target, source:
            assert any(base <= start <= base + n - size for base, n in self.live.items())
        with suppress(simulator.Fault):  # a benchmark copies memory that holds nothing
            self.memory.write(target, self.memory.read(source, size))
        self.clock += 1

    def _TensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, *modes):
        assert [int(n) for n in steps] == [1] * rank and not int(modes[0]) and not int(modes[3])
        lists = ([int(n) for n in items] for items in (sizes, strides, box))
        item, swizzle = 2 ** int(kind), [0, 32, 64, 128][int(modes[1])]
        data = ctypes.create_string_buffer(
            simulator.TensorMap(address, item, *lists, swizzle).encoded()
        )
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(data))

    def _MemAlloc(self, size):
        assert size > 0
        self.live[address := self.memory.allocate(size)] = size
        return address

    def _MemFree(self, address):
        del self.live[address]

    def _MemcpyHtoD(self, address, source, size):
        self.copied += size
        self.memory.write(address, np.frombuffer(ctypes.string_at(source, size), np.uint8))

    def _MemcpyDtoH(self, target, address, size):
        self.copied += size
        ctypes.memmove(target, self.memory.read(address, size).tobytes(), size)

    def _ModuleLoadData(self, image):
        assert image.endswith(b"\0")
        text = image[:-1].decode()
        return SimpleNamespace(text=text, module=simulator.Module(text), context=self.stack[-1])

    def _ModuleUnload(self, module):
        module.module = None

    def _ModuleGetFunction(self, module, name):
        sizes = parameter_sizes(module.text, name.decode())
        return SimpleNamespace(owner=module, name=name.decode(), sizes=sizes, shared=48 * 1024)

    def _FuncSetAttribute(self, function, attribute, value):
        assert "MAX_DYNAMIC_SHARED_SIZE_BYTES" in attribute.name
        function.shared = value

    def _enqueue(self, stream, work):
        self.captures[stream].append(work) if stream in self.captures else work()

    def _MemsetD8Async(self, address, value, size, stream):
        self._enqueue(stream, partial(self.memory.write, address, np.full(size, value, np.uint8)))

    def _LaunchKernelEx(self, config, function, parameters, extra):
        (attribute,) = config.attrs[: config.numAttrs]
        assert "PROGRAMMATIC_STREAM_SERIALIZATION" in attribute.id.name
        assert attribute.value.programmaticStreamSerializationAllowed == 1
        sizes = (getattr(config, f"{of}Dim{axis}") for of in ("grid", "block") for axis in "XYZ")
        rest = config.sharedMemBytes, int(config.hStream), parameters, extra
        self._LaunchKernel(function, *sizes, *rest, dependent=True)

    def _LaunchKernel(self, function, *arguments, dependent=False):
        blocks, gy, gz, threads, by, bz, shared, stream, parameters, extra = arguments
        assert (gy, gz, by, bz, extra) == (1, 1, 1, 1, 0) and blocks > 0
        assert shared <= function.shared and function.owner.context == self.stack[-1]
        values = read_parameters(parameters, function.sizes)
        self.launches.append(SimpleNamespace(context=self.stack[-1], stream=stream, values=values))
        self.clock += 1
        shape = function.name, blocks, threads, shared
        launch = partial(function.owner.module.launch, *shape, values, self.memory)
        self._enqueue(stream, partial(launch, dependent=dependent))


def parameter_sizes(ptx, kernel):
    parameters = re.search(rf"\.entry {kernel}\((.*?)\)", ptx, re.S)[1].split(",")
    return [128 if "[128]" in text else 8 for text in parameters if ".param" in text]


def read_parameters(address, sizes):
    pointers = (ctypes.c_uint64 * len(sizes)).from_address(address)
    pairs = list(zip(pointers, sizes, strict=True))
    assert not any(pointer % min(size, 64) for pointer, size in pairs)
    return [int.from_bytes(ctypes.string_at(*pair), "little") for pair in pairs]


def fake_torch(memory):
    """A module with the parts of PyTorch's interface that qcc uses, on the simulator's memory."""

    class Tensor:
        is_cuda, __dlpack__ = True, None

        def __init__(self, shape, dtype, device=0, offset=0, step=1):
            self.shape, self.dtype, self.device, self.step = tuple(shape), dtype, device, step
            self.numpy_dtype = np.dtype(dtype.removeprefix("torch."))
            self.nbytes = int(np.prod(shape)) * self.element_size()
            self.address = memory.allocate(self.nbytes * step, offset)

        def set(self, array):
            spread = np.repeat(array.reshape(-1), self.step)
            memory.write(self.address, spread.view(np.uint8))
            return self

        def get(self):
            spread = memory.read(self.address, self.nbytes * self.step).view(self.numpy_dtype)
            return spread[:: self.step].reshape(self.shape)

        def stride(self):
            return [self.step * s for s in np.empty(self.shape, np.uint8).strides]

        def copy_(self, source):
            self.set(source.get())

        def element_size(self):
            return self.numpy_dtype.itemsize

        def data_ptr(self):
            return self.address

        def get_device(self):
            return self.device

        def is_contiguous(self):
            return self.step == 1

        def is_neg(self):
            return False

        def is_inference(self):
            return True

        def fill_(self, value):
            return self.set(np.full(self.shape, value, self.numpy_dtype))

        def cpu(self):
            return self.get()

        def detach(self):
            return self

    streams = SimpleNamespace(
        current_stream=lambda device: SimpleNamespace(cuda_stream=7000 + device)
    )
    names = {name: f"torch.{name}" for name in ("uint8", "int8", "int32", "float16", "float32")}
    return SimpleNamespace(Tensor=Tensor, empty=Tensor, cuda=streams, **names)
