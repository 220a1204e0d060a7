"""Writes a plan as C statements, on CUDA's driver API.

They stand in a function that has `module`, `stream`, `qcc_arena`, `qcc_status` and a label
`qcc_end`, and also `allocator` and `qcc_heap` if the program allocates.
"""

from collections.abc import Mapping, Sequence
from textwrap import indent

from qcc.backends.export.c_sizes import Expressions
from qcc.runtime import plan
from qcc.runtime.gpu.launches import MAX_BLOCKS, MAX_MAP_SIZE
from qcc.runtime.plan import Buffer, Step, TensorMap
from qcc.runtime.signature import MAX_MAGNITUDE
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.symbolic.solver import magnitude

HEAP = """\
#ifndef QCC_SLOT_DEFINED
#define QCC_SLOT_DEFINED
typedef struct qcc_slot {
  void *memory;
  int64_t capacity;
} qcc_slot;

/* Makes room for so many bytes, and says whether it could. Launches may still use the old. */
static inline int qcc_reserve(qcc_slot *slot, int64_t bytes, const qcc_allocator *allocator,
                              CUstream stream) {
  if (slot->memory && bytes <= slot->capacity) return 1;
  if (slot->memory) {
    cuStreamSynchronize(stream);
    allocator->release(slot->memory, allocator->context);
  }
  slot->capacity = qcc_max(qcc_max(bytes, 1), slot->capacity + slot->capacity / 2);
  slot->memory = allocator->allocate((size_t)slot->capacity, allocator->context);
  return slot->memory != NULL;
}
#endif"""


def _fail_if(condition: str, status: str) -> str:
    return f"if ({condition}) {{ qcc_status = QCC_{status}; goto qcc_end; }}\n"


def _block(head: str, body: str) -> str:
    return f"{head}{{\n{indent(body, '  ')}}}\n"


class Statements:
    def __init__(
        self,
        expressions: Expressions,
        sizes: Mapping[str, str],
        bases: Sequence[str],
        steps: Sequence[Step],
        checks_flags: bool,
    ):
        """`sizes` and `bases` give their C names. Unless it `checks_flags`, its caller does."""
        self._expressions, self._sizes, self._checks_flags = expressions, sizes, checks_flags
        self.slots = {base: f"qcc_heap[{n}]" for n, base in enumerate(plan.heap_bases(steps))}
        self._bases = dict(enumerate(bases))
        self._bases |= {n: f"(uint64_t)(uintptr_t){slot}.memory" for n, slot in self.slots.items()}
        launches = plan.launches(steps)
        self.kernels = {launch.kernel: launch.local_bytes.at({}) for launch in launches}
        """The shared memory of each."""

    def value(self, value: Expr) -> str:
        return self._expressions.text(value)

    def holds(self, predicates: Sequence[Expr]) -> str:
        return " && ".join(f"{self.value(predicate)} >= 0" for predicate in predicates) or "1"

    def in_doubles(self, polynomial: Expr) -> str:
        """Writes a bound in floating point, which cannot wrap."""
        return polynomial.format(lambda var: f"(double){self._sizes[str(var.key)]}")

    def address(self, buffer: Buffer) -> str:
        offset = f" + (uint64_t)({self.value(buffer.offset)})" if buffer.offset != 0 else ""
        return self._bases[buffer.base] + offset

    def text(self, steps: Sequence[Step]) -> str:
        return "".join(map(self._step, steps))

    def _step(self, step: Step) -> str:
        match step:
            case plan.Launch():
                return self._launch(step)
            case plan.When():
                return _block(f"if ({self.holds(step.predicates)}) ", self.text(step.steps))
            case plan.Loop():
                index = self._sizes[step.index]
                head = f"for ({index} = 0; {self.holds(step.predicates)}; {index}++) "
                return _block(head, self.text(step.steps))
            case plan.Assign():
                values = (
                    f"const int64_t qcc_new[] = {{{', '.join(map(self.value, step.values))}}};\n"
                )
                lines = (f"{self._sizes[s]} = qcc_new[{n}];\n" for n, s in enumerate(step.sizes))
                return _block("", values + "".join(lines))
            case plan.Read():
                is_bad = _fail_if(f"qcc_value > {MAX_ELEMENTS}u", "INVALID_SIZE")
                bind = f"{self._sizes[step.size]} = (int64_t)qcc_value;\n"
                return _block("", self._read(step.buffer, step.bytes) + is_bad + bind)
            case plan.Require():
                overflows = f"{self.in_doubles(magnitude(step.margin))} > {MAX_MAGNITUDE}.0"
                return _fail_if(f"{overflows} || {self.value(step.margin)} < 0", "INVALID_SIZE")
            case plan.Check():
                test = self._read(step.flag, 1) + _fail_if("qcc_value", "INDEX_OUT_OF_RANGE")
                return _block("", test) if self._checks_flags else ""
            case plan.Reserve():
                is_huge = f"{self.in_doubles(magnitude(step.elements))} > {MAX_ELEMENTS}.0"
                size, slot = self.value(step.elements * step.item), self.slots[step.base]
                has_room = f"qcc_reserve(&{slot}, {size}, allocator, stream)"
                return _fail_if(f"{is_huge} || !{has_room}", "OUT_OF_MEMORY")
            case plan.Clear():
                size = f"(size_t)({self.value(step.bytes)})"
                call = f"cuMemsetD8Async({self.address(step.buffer)}, 0, {size}, stream)"
                return _fail_if(call, "DRIVER_ERROR")
            case plan.Swap():
                first, second = self.slots[step.first], self.slots[step.second]
                swap = (
                    f"const qcc_slot qcc_old = {first};\n{first} = {second};\n{second} = qcc_old;\n"
                )
                return _block("", swap)
            case plan.Routine():
                raise AssertionError("a GPU's kernels are compiled together")

    def _read(self, buffer: Buffer, width: int) -> str:
        """GPUs and their hosts are little-endian, so a byte lands in the lowest bits."""
        copy = f"cuMemcpyDtoH(&qcc_value, {self.address(buffer)}, {width})"
        failed = _fail_if(f"cuStreamSynchronize(stream) || {copy}", "DRIVER_ERROR")
        return f"uint64_t qcc_value = 0;\n{failed}"

    def _tensor_map(self, number: int, view: TensorMap[Expr]) -> str:
        sizes, strides = (
            ", ".join(f"(cuuint64_t)({self.value(size)})" for size in items)
            for items in (view.sizes, view.strides)
        )
        too_large = " || ".join(f"qcc_sizes[{n}] > {MAX_MAP_SIZE}" for n in range(len(view.sizes)))
        encode = f"""\
cuTensorMapEncodeTiled(qcc_maps + {number}, CU_TENSOR_MAP_DATA_TYPE_UINT{8 * view.item},
      {len(view.sizes)}, (void *)(uintptr_t)qcc_values[{len(self._sizes) + view.buffer}],
      qcc_sizes, qcc_strides, qcc_box, qcc_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)"""
        declarations = f"""\
const cuuint64_t qcc_sizes[] = {{{sizes}}}, qcc_strides[] = {{{strides}}};
const cuuint32_t qcc_box[] = {{{", ".join(map(str, view.box))}}}, qcc_steps[] = {{1, 1, 1}};
"""
        tests = _fail_if(too_large, "INVALID_SIZE") + _fail_if(encode, "DRIVER_ERROR")
        return _block("", declarations + tests)

    def _launch(self, launch: plan.Launch) -> str:
        values = [f"(uint64_t){size}" for size in self._sizes.values()]
        values += map(self.address, launch.buffers)
        pointers = [f"qcc_values + {n}" for n in range(len(values))]
        pointers += [f"qcc_maps + {n}" for n in range(len(launch.maps))]
        body = f"const int64_t qcc_blocks = {self.value(launch.tasks)};\n"
        if launch.maps:  # C99 cannot ask for the alignment that a tensor map needs
            body += f"char qcc_room[{128 * len(launch.maps) + 128}];\n"
            aligned = "((uintptr_t)qcc_room + 127) / 128 * 128"
            body += f"CUtensorMap *qcc_maps = (CUtensorMap *)({aligned});\n"
        body += f"uint64_t qcc_values[] = {{{', '.join(values)}}};\n"
        body += f"void *qcc_arguments[] = {{{', '.join(pointers)}}};\n"
        body += "".join(self._tensor_map(*item) for item in enumerate(launch.maps))
        kernel, shared = list(self.kernels).index(launch.kernel), self.kernels[launch.kernel]
        call = f"""\
cuLaunchKernel(module->kernels[{kernel}], (unsigned)qcc_blocks, 1, 1,
                   {launch.threads}, 1, 1, {shared}, stream, qcc_arguments, NULL)"""
        body += _fail_if(f"qcc_blocks > {MAX_BLOCKS}", "INVALID_SIZE") + _fail_if(
            call, "DRIVER_ERROR"
        )
        return _block(f"if ({self.value(launch.tasks)} > 0) ", body)
