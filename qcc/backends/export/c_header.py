"""The C header of an exported object."""

import re
from collections.abc import Sequence

from qcc.backends.export import c_sizes
from qcc.runtime import abi
from qcc.runtime.signature import Parameter, Signature
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import product
from qcc.symbolic.shapes import MAX_RANK
from qcc.targets import Target

_POOL = """\
#ifndef QCC_POOL_DEFINED
#define QCC_POOL_DEFINED
typedef struct qcc_pool {
  size_t struct_size;
  int32_t threads;
  void *context;
  /* Calls task(args, worker) once for each worker in [0, workers), in any order or at once,
     in the caller's floating-point mode, and returns when all are done. */
  void (*parallel_for)(void *context, void (*task)(void *args, int32_t worker), void *args,
                       int32_t workers);
} qcc_pool;
#endif

#if defined(_OPENMP) && !defined(QCC_OPENMP_DEFINED)
#define QCC_OPENMP_DEFINED
/* Reads the thread's floating-point mode: rounding, and flushing to zero. */
static inline uint64_t qcc_float_mode(void) {
#if defined(__aarch64__)
  uint64_t mode;
  __asm__ __volatile__("mrs %0, fpcr" : "=r"(mode));
#else
  uint32_t mode;
  __asm__ __volatile__("stmxcsr %0" : "=m"(mode));
#endif
  return mode;
}

static inline void qcc_set_float_mode(uint64_t mode) {
#if defined(__aarch64__)
  __asm__ __volatile__("msr fpcr, %0" : : "r"(mode) : "memory");
#else
  const uint32_t word = (uint32_t)mode;
  __asm__ __volatile__("ldmxcsr %0" : : "m"(word) : "memory");
#endif
}

static inline void qcc_openmp_parallel_for(void *context, void (*task)(void *, int32_t),
                                           void *args, int32_t workers) {
  const uint64_t callers = qcc_float_mode();
  int32_t worker;
  (void)context;
#pragma omp parallel for num_threads(workers) schedule(static, 1)
  for (worker = 0; worker < workers; worker++) {
    const uint64_t own = qcc_float_mode();
    qcc_set_float_mode(callers);
    task(args, worker);
    qcc_set_float_mode(own);
  }
}

/* A pool of OpenMP's threads. Pass omp_get_max_threads() to use them all. */
static inline qcc_pool qcc_openmp_pool(int32_t threads) {
  qcc_pool pool = {sizeof(qcc_pool), threads, NULL, qcc_openmp_parallel_for};
  return pool;
}
#endif"""

_STATUS = f"""\
#ifndef QCC_STATUS_DEFINED
#define QCC_STATUS_DEFINED
#define QCC_SUCCESS {abi.SUCCESS}
#define QCC_NULL_POINTER {abi.NULL_POINTER}
#define QCC_INVALID_SIZE {abi.INVALID_SIZE} /* or too small a workspace */
#define QCC_UNSUPPORTED_CPU {abi.UNSUPPORTED_CPU}
#define QCC_INDEX_OUT_OF_RANGE {abi.INDEX_OUT_OF_RANGE}
#define QCC_DRIVER_ERROR {abi.DRIVER_ERROR} /* from CUDA */
#endif"""

ALLOCATOR = f"""\
#ifndef QCC_ALLOCATOR_DEFINED
#define QCC_ALLOCATOR_DEFINED
#define QCC_OUT_OF_MEMORY {abi.OUT_OF_MEMORY}
typedef struct qcc_allocator {{
  /* Returns memory that is aligned to 16 bytes, or NULL. */
  void *(*allocate)(size_t bytes, void *context);
  void (*release)(void *memory, void *context);
  void *context;
}} qcc_allocator;

/* A result whose size is known only during the call. After QCC_SUCCESS, `data` is from the
   allocator, and the caller releases it. After any other status, nothing is left to release. */
typedef struct qcc_result {{
  void *data;
  int64_t shape[{MAX_RANK}];
}} qcc_result;
#endif"""

_RESERVED = set(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    complex concept const const_cast consteval constexpr constinit continue co_await co_return
    co_yield decltype default delete do double dynamic_cast else enum errno explicit export extern
    false float for friend goto if inline int linux long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq pool private protected public qcc_pool register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast stderr stdin
    stdout struct switch template this thread_local throw true try typedef typeid typename typeof
    union unix unsigned using virtual void volatile while workspace workspace_bytes xor
    xor_eq module stream allocator""".split()
)


def text(name: str, signature: Signature, targets: Sequence[Target]) -> str:
    pointers, sizes = parameters(signature)
    run = [*pointers, *sizes, *_tail(signature).values()]
    needs = (
        f"{t.name} ({', '.join(t.features) or 'any CPU of this architecture'})" for t in targets
    )
    types = "\n\n".join([_POOL, *[ALLOCATOR] * signature.allocates])
    body = f"""\
{types}

/* Bytes of workspace for one call with this pool. NULL means the calling thread alone.
   It is 0 where {name}_run would refuse the sizes or the CPU. */
size_t {name}_workspace_size({", ".join([*sizes, "const qcc_pool *pool"])});

/* Returns a QCC_ status. Arrays are in C order, and no result may overlap another array.
   Calls that run at once each need a workspace of their own, which may have any alignment.
{described(signature)} */
int32_t {name}_run({", ".join(run)});

/* The target whose code runs on this CPU, or NULL if none can. */
const char *{name}_target(void);

/* After QCC_UNSUPPORTED_CPU, a feature that is missing. Otherwise NULL. */
const char *{name}_missing_feature(void);"""
    if signature.nesting:
        body += f"\n\n{_by_number(name, signature)}"
    return framed(name, "; ".join(needs), body)


def _tail(signature: Signature) -> dict[str, str]:
    """Returns the declarations of the parameters that follow the sizes, by their names."""
    types = {"workspace": "void *", "workspace_bytes": "size_t ", "pool": "const qcc_pool *"}
    types |= {"allocator": "const qcc_allocator *"} if signature.allocates else {}
    return {name: type_ + name for name, type_ in types.items()}


def _by_number(name: str, signature: Signature) -> str:
    """Nested arguments have as many leaves as a model has layers, too many to name in a call."""
    arrays, declared = (*signature.inputs, *signature.results), parameters(signature)[1]
    sizes = c_names(signature)[len(arrays) :]
    expressions = c_sizes.Expressions(name, dict(zip(signature.sizes, sizes, strict=True)))
    counts = [
        "sizeof(qcc_result)"
        if signature.is_late(*array.shape)
        else expressions.text(product(array.shape) * array.dtype.itemsize)
        for array in arrays
    ]
    cases = "".join(f"    case {n}: return (size_t)({count});\n" for n, count in enumerate(counts))
    pointers = [f"({_pointee(a, signature)} *)qcc_arrays[{n}]" for n, a in enumerate(arrays)]
    tail = _tail(signature)
    run = ", ".join(["void *const *qcc_arrays", *declared, *tail.values()])
    return f"""\
{expressions.helpers()}

/* The same arrays by number, in that order. */
enum {{ {name}_array_count = {len(arrays)} }};

/* For sizes that {name}_workspace_size accepts. */
static inline size_t {name}_array_bytes({", ".join(["int qcc_array", *declared])}) {{
{"".join(f"  (void){size};" for size in sizes)}
  switch (qcc_array) {{
{cases}    default: return 0;
  }}
}}

static inline int32_t {name}_run_arrays({run}) {{
  return {name}_run({", ".join([*pointers, *sizes, *tail])});
}}"""


def framed(name: str, target: str, body: str, includes: Sequence[str] = ()) -> str:
    included = "".join(f"#include <{file}>\n" for file in ("stddef.h", "stdint.h", *includes))
    return f"""\
/* Generated by qcc for {target}. */
#ifndef QCC_{name}_H
#define QCC_{name}_H

{included}
#ifdef __cplusplus
extern "C" {{
#endif

{_STATUS}

{body}

#ifdef __cplusplus
}}
#endif
#endif
"""


def parameters(signature: Signature) -> tuple[list[str], list[str]]:
    """Returns the C declarations of the arrays, and those of the run-time sizes."""
    arrays, names = (*signature.inputs, *signature.results), c_names(signature)
    pointers = [
        f"{'const ' * signature.is_read_only(number)}{_pointee(array, signature)} *{names[number]}"
        for number, array in enumerate(arrays)
    ]
    return pointers, [f"int64_t {size}" for size in names[len(arrays) :]]


def described(signature: Signature) -> str:
    pairs = zip(c_names(signature), (*signature.inputs, *signature.results), strict=False)
    lines = [f"{name}: {a.dtype}[{', '.join(map(str, a.shape))}]" for name, a in pairs]
    lines += [comment(requirement.message) for requirement in signature.requirements]
    return "".join(f"\n     {line}" for line in lines)


def _pointee(array: Parameter, signature: Signature) -> str:
    return "qcc_result" if signature.is_late(*array.shape) else _c_type(array.dtype)


def _c_type(dtype: DType) -> str:
    others = {
        dtypes.BOOL: "uint8_t",
        **dict.fromkeys(dtypes.NARROW, "uint8_t"),
        dtypes.F32: "float",
        dtypes.F64: "double",
    }
    return others.get(dtype) or (f"{dtype}_t" if dtype in dtypes.INTEGERS else "uint16_t")


def c_names(signature: Signature) -> list[str]:
    names: list[str] = []
    for name in signature.names:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if re.match("(?!qcc_|QCC_|cu[A-Z]|CU)[A-Za-z]", name) else f"arg{name}"
        macro = name.endswith("_t") or (name.isupper() and (len(name) > 1 or name == "I"))
        name += "_" * macro
        while name in _RESERVED or name in names:
            name += "_"
        names.append(name)
    return names


def comment(text: str) -> str:
    """Returns the text without characters that could end a C comment or splice its lines."""
    return re.sub(r"[^\w ,.()+<>=-]", " ", text, flags=re.ASCII)
