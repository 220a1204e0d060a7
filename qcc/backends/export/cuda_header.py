"""A C header that loads a GPU program's kernels and launches them, through the driver API."""

from collections.abc import Sequence
from textwrap import indent

from qcc.backends.export import c_header, c_sizes, cuda_steps
from qcc.runtime.executable import Executable
from qcc.runtime.gpu.launches import ARGUMENT_ALIGNMENT
from qcc.runtime.signature import MAX_MAGNITUDE, Parameter
from qcc.symbolic.expr import product
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.targets.target import Device


def gpus(device: Device, cubin: bool) -> str:
    """Says which GPUs run an exported file. The driver compiles PTX for later GPUs, but machine
    code runs only within its own major version."""
    major, minor = device.capability
    if device.exact or (cubin and minor == 9):
        return f"compute capability {major}.{minor} only"
    if cubin:
        return f"compute capability {major}.x only; export a .ptx for later GPUs"
    return f"compute capability {major}.{minor} and later"


def text(executable: Executable, offsets: Sequence[int], weight_bytes: int, runs_on: str) -> str:
    """Returns the header. `offsets` gives each constant's position in the file of weights."""
    writer = _Writer(executable, offsets)
    parts = [writer.load_functions(weight_bytes), writer.workspace_size_function()]
    if writer.needs_host:
        parts.append(writer.plan_function("run", writer.why_it_waits()))
    else:
        parts.append(writer.plan_function("enqueue", "Enqueues the program on the stream"))
        parts += [writer.check_function(), writer.run_function()]
    heap = [c_header.ALLOCATOR, cuda_steps.HEAP] if executable.signature.allocates else []
    target = f"{executable.target}: {runs_on}"
    body = "\n\n".join([writer.expressions.helpers(), *heap, *parts])
    return c_header.framed(executable.name, target, body, ["cuda.h"])


class _Writer:
    def __init__(self, executable: Executable, offsets: Sequence[int]):
        self.executable = executable
        self.name = executable.name
        self.signature = executable.signature
        names, count = c_header.c_names(self.signature), len(self.signature.sizes)
        self.arrays = names[: len(names) - count]
        self.sizes = dict(zip(self.signature.sizes, names[len(self.arrays) :], strict=True))
        self.bound = {name: f"qcc_size{n}" for n, name in enumerate(self.signature.bound)}
        self.expressions = c_sizes.Expressions(self.name, self.sizes | self.bound)
        bases = [
            *(f"(uint64_t)(uintptr_t){array}" for array in self.arrays),
            *(f"module->weights + {offset}" for offset in offsets),
            "qcc_arena",
        ]
        self.wait, self.needs_host = executable.wait, executable.needs_host
        self.checks = executable.late_checks
        self.statements = cuda_steps.Statements(
            self.expressions, self.sizes | self.bound, bases, executable.plan, self.needs_host
        )
        self.value, self.kernels = self.statements.value, self.statements.kernels

    def load_functions(self, weight_bytes: int) -> str:
        name = self.name
        steps = "".join(
            f"""
  if (!status) status = cuModuleGetFunction(&module->kernels[{n}], module->code, "{kernel}");
  if (!status) status = cuFuncSetAttribute(module->kernels[{n}], shared, {shared});"""
            for n, (kernel, shared) in enumerate(self.kernels.items())
        )
        return f"""\
/* The kernels and the weights, in one context. Any number of calls may share it. */
typedef struct {name}_module {{
  CUmodule code;
  CUdeviceptr weights;
  CUfunction kernels[{max(len(self.kernels), 1)}];
}} {name}_module;

static inline void {name}_unload({name}_module *module) {{
  if (module->weights) cuMemFree(module->weights);
  if (module->code) cuModuleUnload(module->code);
  module->weights = 0;
  module->code = NULL;
}}

/* Loads into the current context. `image` holds the .cubin file, or the .ptx file and then a zero
   byte. `weights` holds the .weights file. Neither is needed afterwards. */
static inline CUresult {name}_load({name}_module *module, const void *image, const void *weights,
                                   size_t weights_bytes) {{
  const CUfunction_attribute shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  CUresult status;
  (void)shared;
  if (!module || !image || weights_bytes != {weight_bytes}u || (weights_bytes && !weights))
    return CUDA_ERROR_INVALID_VALUE;
  module->weights = 0;
  module->code = NULL;
  status = cuModuleLoadData(&module->code, image);{steps}
  if (!status && weights_bytes) status = cuMemAlloc(&module->weights, weights_bytes);
  if (!status && weights_bytes) status = cuMemcpyHtoD(module->weights, weights, weights_bytes);
  if (!status) status = cuCtxSynchronize();
  if (status) {name}_unload(module);
  return status;
}}"""

    def workspace_size_function(self) -> str:
        signature, sizes = self.signature, c_header.parameters(self.signature)[1]
        tests = [f"(uint64_t){size} <= {MAX_ELEMENTS}u" for size in self.sizes.values()]
        for array in (*signature.inputs, *signature.results):
            if product(array.shape).constant is None and not signature.is_late(*array.shape):
                count = " * ".join(f"(double)({self.value(size)})" for size in array.shape)
                tests.append(f"{count} <= {MAX_ELEMENTS}.0")
        for bound in signature.magnitudes:
            tests.append(f"{self.statements.in_doubles(bound)} <= {MAX_MAGNITUDE}.0")
        tests.append(self.statements.holds([item.margin for item in signature.requirements]))
        valid = "\n      && ".join(dict.fromkeys(tests))
        return f"""\
/* Bytes of device memory for one call, at any alignment. It is 0 for sizes that are refused. */
static inline size_t {self.name}_workspace_size({", ".join(sizes) or "void"}) {{
  if (!({valid})) return 0;
  return (size_t)({self.value(self.executable.workspace + 256)});
}}"""

    def call_parameters(self) -> str:
        pointers, sizes = c_header.parameters(self.signature)
        tail = ["void *workspace", "size_t workspace_bytes", f"const {self.name}_module *module"]
        allocator = ["const qcc_allocator *allocator"] * self.signature.allocates
        return ", ".join([*pointers, *sizes, *tail, "CUstream stream", *allocator])

    def why_it_waits(self) -> str:
        place = f", first at {c_header.comment(self.wait.origin).strip()}" if self.wait else ""
        return f"Waits for the stream{place}, so it cannot be captured.\n   It runs the program"

    def plan_function(self, role: str, summary: str) -> str:
        name, signature = self.name, self.signature
        arrays = zip(self.arrays, signature.inputs + signature.results, strict=True)
        checks = "".join(self._pointer_checks(*pair) for pair in arrays)
        variables = "".join(f"  int64_t {size} = 0;\n" for size in self.bound.values())
        if signature.allocates:
            variables += (
                f"  qcc_slot qcc_heap[{len(self.statements.slots) + 1}] = {{{{NULL, 0}}}};\n"
            )
            checks += "  if (!allocator || !allocator->allocate || !allocator->release)"
            checks += " return QCC_NULL_POINTER;\n"
        unused = "".join(
            f"  (void){item};\n" for item in ("qcc_arena", "stream", *self.bound.values())
        )
        steps = indent(self.statements.text(self.executable.plan), "  ")
        return f"""\
/* {summary}, and returns a QCC_ status. Arrays are in device memory, in C
   order and aligned to {ARGUMENT_ALIGNMENT} bytes, and no result may overlap another array.
{c_header.described(signature)} */
static inline int32_t {name}_{role}({self.call_parameters()}) {{
  const size_t qcc_needed = {name}_workspace_size({", ".join(self.sizes.values())});
  const uint64_t qcc_arena = ((uint64_t)(uintptr_t)workspace + 255) / 256 * 256;
  int32_t qcc_status = QCC_SUCCESS;
{variables}{unused}  if (!module || !module->code || !workspace) return QCC_NULL_POINTER;
  if (!qcc_needed || workspace_bytes < qcc_needed) return QCC_INVALID_SIZE;
{checks}{steps}  goto qcc_end;
qcc_end:
{self._hand_over() if signature.allocates else ""}  return qcc_status;
}}"""

    def _pointer_checks(self, pointer: str, array: Parameter) -> str:
        if self.signature.is_late(*array.shape):
            return f"  if (!{pointer}) return QCC_NULL_POINTER;\n"
        return f"""\
  if (!{pointer} && {self.value(product(array.shape))} != 0) return QCC_NULL_POINTER;
  if ((uintptr_t){pointer} % {ARGUMENT_ALIGNMENT}) return QCC_INVALID_SIZE;
"""

    def _hand_over(self) -> str:
        """Gives the caller the results that were allocated, and releases the rest of the heap."""
        signature, slots = self.signature, self.statements.slots
        lines = ["if (cuStreamSynchronize(stream) && !qcc_status) qcc_status = QCC_DRIVER_ERROR;"]
        for number in signature.late_results:
            base = len(signature.inputs) + number
            record, memory = self.arrays[base], f"{slots[base]}.memory"
            shape = enumerate(map(self.value, signature.results[number].shape))
            lines += [f"{record}->shape[{axis}] = {size};" for axis, size in shape]
            lines.append(f"if (!qcc_status) {{ {record}->data = {memory}; {memory} = NULL; }}")
        release = "if ({0}.memory) allocator->release({0}.memory, allocator->context);"
        return "".join(f"  {line}\n" for line in [*lines, *map(release.format, slots.values())])

    def check_function(self) -> str:
        parameters = [*c_header.parameters(self.signature)[1], "void *workspace", "CUstream stream"]
        unused = "".join(
            f"\n  (void){name};" for name in (*self.sizes.values(), "qcc_arena", "stream")
        )
        flags = "".join(
            f"""
  {{
    uint8_t qcc_flag;
    if (cuStreamSynchronize(stream) || cuMemcpyDtoH(&qcc_flag, {address}, 1))
      return QCC_DRIVER_ERROR;
    if (qcc_flag) return QCC_INDEX_OUT_OF_RANGE;
  }}"""
            for address in (self.statements.address(check.flag) for check in self.checks)
        )
        return f"""\
/* Says whether an index was out of range in the last call or replay that used this workspace. Only
   a program that looks up by run-time indices waits for the stream here. */
static inline int32_t {self.name}_check({", ".join(parameters)}) {{
  const uint64_t qcc_arena = ((uint64_t)(uintptr_t)workspace + 255) / 256 * 256;{unused}{flags}
  return QCC_SUCCESS;
}}"""

    def run_function(self) -> str:
        name, sizes = self.name, list(self.sizes.values())
        arguments = ", ".join([*self.arrays, *sizes, "workspace, workspace_bytes, module, stream"])
        checking = f"""
  CUstreamCaptureStatus qcc_capture;
  if (qcc_status) return qcc_status;
  if (cuStreamIsCapturing(stream, &qcc_capture)) return QCC_DRIVER_ERROR;
  if (!qcc_capture) return {name}_check({", ".join([*sizes, "workspace, stream"])});"""
        return f"""\
/* Enqueues the program, and then checks it unless the stream is capturing a graph. */
static inline int32_t {name}_run({self.call_parameters()}) {{
  const int32_t qcc_status = {name}_enqueue({arguments});{checking * bool(self.checks)}
  return qcc_status;
}}"""
