"""A C header that loads a GPU program's kernels and launches them, through the driver API."""

from collections.abc import Sequence

from qcc.backends.export import c_header, c_sizes
from qcc.runtime.executable import Executable
from qcc.runtime.launches import ARGUMENT_ALIGNMENT, MAX_BLOCKS, MAX_MAP_SIZE, Launch, TensorMap
from qcc.runtime.signature import MAX_MAGNITUDE
from qcc.symbolic.expr import Expr, product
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
    parts = (
        writer.load_functions(weight_bytes),
        writer.workspace_size_function(),
        writer.enqueue_function(),
        writer.check_function(),
        writer.run_function(),
    )
    target = f"{executable.target}: {runs_on}"
    body = "\n\n".join([writer.expressions.helpers(), *parts])
    return c_header.framed(executable.name, target, body, ["cuda.h"])


class _Writer:
    def __init__(self, executable: Executable, offsets: Sequence[int]):
        self.executable = executable
        self.name = executable.name
        self.signature = executable.signature
        names, count = c_header.c_names(self.signature), len(self.signature.sizes)
        self.arrays = names[: len(names) - count]
        self.sizes = dict(zip(self.signature.sizes, names[len(self.arrays) :], strict=True))
        self.expressions = c_sizes.Expressions(self.name, self.sizes)
        self.kernels = list(dict.fromkeys((s.kernel, s.shared_bytes) for s in executable.launches))
        self.bases = [
            *(f"(uint64_t)(uintptr_t){array}" for array in self.arrays),
            *(f"module->weights + {offset}" for offset in offsets),
            "qcc_arena",
        ]

    def value(self, value: Expr) -> str:
        return self.expressions.text(value)

    def holds(self, predicates: Sequence[Expr]) -> str:
        return " && ".join(f"{self.value(predicate)} >= 0" for predicate in predicates) or "1"

    def load_functions(self, weight_bytes: int) -> str:
        name = self.name
        steps = "".join(
            f"""
  if (!status) status = cuModuleGetFunction(&module->kernels[{n}], module->code, "{kernel}");
  if (!status) status = cuFuncSetAttribute(module->kernels[{n}], shared, {shared});"""
            for n, (kernel, shared) in enumerate(self.kernels)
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
            if product(array.shape).constant is None:  # in floating point, which cannot wrap
                count = " * ".join(f"(double)({self.value(size)})" for size in array.shape)
                tests.append(f"{count} <= {MAX_ELEMENTS}.0")
        for bound in signature.magnitudes:
            in_doubles = bound.format(lambda var: f"(double){self.sizes[str(var.key)]}")
            tests.append(f"{in_doubles} <= {MAX_MAGNITUDE}.0")
        tests.append(self.holds([requirement.margin for requirement in signature.requirements]))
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
        return ", ".join([*pointers, *sizes, *tail, "CUstream stream"])

    def enqueue_function(self) -> str:
        name, signature = self.name, self.signature
        checks = "".join(
            f"""
  if (!{pointer} && {self.value(product(array.shape))} != 0) return QCC_NULL_POINTER;
  if ((uintptr_t){pointer} % {ARGUMENT_ALIGNMENT}) return QCC_INVALID_SIZE;"""
            for pointer, array in zip(
                self.arrays, signature.inputs + signature.results, strict=True
            )
        )
        launches = "".join(map(self.launch, self.executable.launches))
        return f"""\
/* Enqueues the program on the stream, and returns a QCC_ status. Arrays are in device memory, in C
   order and aligned to {ARGUMENT_ALIGNMENT} bytes, and no result may overlap another array.
{c_header.described(signature)} */
static inline int32_t {name}_enqueue({self.call_parameters()}) {{
  const size_t qcc_needed = {name}_workspace_size({", ".join(self.sizes.values())});
  const uint64_t qcc_arena = ((uint64_t)(uintptr_t)workspace + 255) / 256 * 256;
  (void)qcc_arena;
  (void)stream;
  if (!module || !module->code || !workspace) return QCC_NULL_POINTER;
  if (!qcc_needed || workspace_bytes < qcc_needed) return QCC_INVALID_SIZE;{checks}
{launches}  return QCC_SUCCESS;
}}"""

    def check_function(self) -> str:
        parameters = [*c_header.parameters(self.signature)[1], "void *workspace", "CUstream stream"]
        unused = "".join(
            f"\n  (void){name};" for name in (*self.sizes.values(), "qcc_arena", "stream")
        )
        flags = "".join(
            f"""
  {{
    uint8_t qcc_flag;
    if (cuStreamSynchronize(stream) || cuMemcpyDtoH(&qcc_flag, qcc_arena + {self.value(offset)}, 1))
      return QCC_DRIVER_ERROR;
    if (qcc_flag) return QCC_INDEX_OUT_OF_RANGE;
  }}"""
            for offset, _ in self.executable.checks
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
  const int32_t qcc_status = {name}_enqueue({arguments});{checking * bool(self.executable.checks)}
  return qcc_status;
}}"""

    def tensor_map(self, number: int, view: TensorMap[Expr], first_buffer: int) -> str:
        sizes, strides = (
            ", ".join(f"(cuuint64_t)({self.value(size)})" for size in items)
            for items in (view.sizes, view.strides)
        )
        too_large = " || ".join(f"qcc_sizes[{n}] > {MAX_MAP_SIZE}" for n in range(len(view.sizes)))
        return f"""
    {{
      const cuuint64_t qcc_sizes[] = {{{sizes}}}, qcc_strides[] = {{{strides}}};
      const cuuint32_t qcc_box[] = {{{", ".join(map(str, view.box))}}}, qcc_steps[] = {{1, 1, 1}};
      if ({too_large}) return QCC_INVALID_SIZE;
      if (cuTensorMapEncodeTiled(qcc_maps + {number}, CU_TENSOR_MAP_DATA_TYPE_UINT{8 * view.item},
            {len(view.sizes)}, (void *)(uintptr_t)qcc_values[{first_buffer + view.buffer}],
            qcc_sizes, qcc_strides, qcc_box, qcc_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        return QCC_DRIVER_ERROR;
    }}"""

    def launch(self, launch: Launch) -> str:
        blocks = self.value(launch.blocks)
        tests = [
            f"{'!' * (not holds)}({self.holds(predicates)})"
            for predicates, holds in launch.conditions
        ]
        values = [f"(uint64_t){size}" for size in self.sizes.values()]
        values += [
            self.bases[base] + f" + (uint64_t)({self.value(offset)})" * (offset != 0)
            for base, offset in launch.buffers
        ]
        pointers = [f"qcc_values + {n}" for n in range(len(values))]
        pointers += [f"qcc_maps + {n}" for n in range(len(launch.maps))]
        # C99 cannot ask for the alignment that a tensor map needs.
        room = f"""
    char qcc_room[{128 * len(launch.maps) + 128}];
    CUtensorMap *qcc_maps = (CUtensorMap *)(((uintptr_t)qcc_room + 127) / 128 * 128);"""
        maps = "".join(self.tensor_map(*item, len(self.sizes)) for item in enumerate(launch.maps))
        kernel = self.kernels.index((launch.kernel, launch.shared_bytes))
        return f"""\
  if ({" && ".join([*tests, f"{blocks} > 0"])}) {{
    const int64_t qcc_blocks = {blocks};{room * bool(maps)}
    uint64_t qcc_values[] = {{{", ".join(values)}}};
    void *qcc_arguments[] = {{{", ".join(pointers)}}};{maps}
    if (qcc_blocks > {MAX_BLOCKS}) return QCC_INVALID_SIZE;
    if (cuLaunchKernel(module->kernels[{kernel}], (unsigned)qcc_blocks, 1, 1,
                       {launch.threads}, 1, 1, {launch.shared_bytes}, stream, qcc_arguments, NULL))
      return QCC_DRIVER_ERROR;
  }}
"""
