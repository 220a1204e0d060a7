"""What the machine that we are on has."""

import ctypes
import errno
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from qcc.support.errors import Unavailable
from qcc.support.pages import IS_X86_LINUX, CodePages
from qcc.targets.atom import Atom
from qcc.targets.cpu import AMX_PERMISSION, ARM, CPUID, HOST_TRIPLE, HWCAP, OSXSAVE, X86_ROUTINES
from qcc.targets.target import Caches, Target

SYSCTL = {
    "dotprod": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
    "bf16": "hw.optional.arm.FEAT_BF16",
}
"""These are macOS's names for Arm's optional features. Every Arm Mac has NEON."""

_ASK_FOR_TILES = 158, *AMX_PERMISSION  # the number of arch_prctl
_DENIALS = {errno.ENOSPC: "a thread's signal stack is too small; give sigaltstack more room"}
_OPENMP_BINDINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP = re.compile(rb"/.*/lib[gi]?omp5?[-.][^/\n]*")
_EXTENDED = 0x80000000
"""The first leaf of each range of CPUID gives the range's last."""


def check_system() -> None:
    """Refuses a system whose object files, calling convention or instructions qcc lacks."""
    if sys.platform in ("win32", "cygwin"):
        raise Unavailable("qcc runs on Linux and macOS, not on Windows; use it there under WSL 2")
    if (machine := platform.machine()).lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        raise Unavailable(f"qcc runs on x86-64 and AArch64, not on {machine}; use such a machine")


@cache
def features() -> frozenset[str]:
    """Returns the features that both the CPU and the operating system support. Code for AMX also
    needs `request_permission`."""
    if HOST_TRIPLE == ARM:  # LLVM's query lacks the dot products
        system = ctypes.CDLL(None)
        return _from_sysctl(system) if sys.platform == "darwin" else _from_hwcaps(system)
    return _from_cpuid() if IS_X86_LINUX else _from_llvm() - {"amx-tile"}


def request_permission(needed: Sequence[str]) -> str | None:
    """Asks Linux for the tile registers if these features include them, and returns the reason for
    a denial. A process that uses them without asking is killed. A grant enlarges every signal
    frame of the process for good, so only code that is about to run should ask."""
    if "amx-tile" not in needed or not IS_X86_LINUX or "amx-tile" not in _from_cpuid():
        return None
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0:
        return None
    cause = _DENIALS.get(error := ctypes.get_errno(), os.strerror(error))
    return f"the system denied this process permission to use AMX (arch_prctl: {cause})"


@cache
def _from_cpuid() -> frozenset[str]:
    """/proc/cpuinfo would describe the real CPU, even to a process that is being emulated."""

    def call(routine: str, *arguments: object) -> int:
        code = bytes.fromhex(X86_ROUTINES[routine])
        pages = CodePages(len(code), lambda _: code)
        return ctypes.CFUNCTYPE(ctypes.c_uint32)(pages.address)(*arguments)

    @cache
    def cpuid(leaf: int, subleaf: int) -> dict[str, int]:
        call("cpuid", ctypes.c_uint32(leaf), subleaf, words := (ctypes.c_uint32 * 4)())
        return dict(zip("abcd", words, strict=True))

    saved = call("xgetbv") if cpuid(1, 0)["c"] >> OSXSAVE & 1 else 0
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in CPUID.items()
        if leaf <= cpuid(leaf & _EXTENDED, 0)["a"] and saved & state == state
        if cpuid(leaf, subleaf)[register] >> bit & 1
    )


def _from_hwcaps(system: Any) -> frozenset[str]:
    """Returns an Arm CPU's features, from Linux's auxiliary vector."""
    system.getauxval.restype = ctypes.c_ulong
    return frozenset(
        name
        for name, (entry, bit) in HWCAP.items()
        if system.getauxval(ctypes.c_ulong(entry)) >> bit & 1
    )


def _from_sysctl(system: Any) -> frozenset[str]:
    """Returns an Arm CPU's features on macOS. An unknown name leaves the answer at 0."""

    def is_set(key: str) -> bool:
        answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
        buffers = ctypes.pointer(answer), ctypes.pointer(size)
        system.sysctlbyname(key.encode(), *buffers, None, ctypes.c_size_t(0))
        return answer.value != 0

    return frozenset({"neon", *(name for name, key in SYSCTL.items() if is_set(key))})


def _from_llvm() -> frozenset[str]:
    import llvmlite.binding as llvm

    try:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot ask on this system
        return frozenset()


def _gpu_attributes(ordinal: int, *names: str) -> tuple[int, ...] | None:
    """Asks the driver, if there is such a GPU and a way to reach it."""
    try:
        cuda: Any = import_module("cuda.bindings.driver")
        if cuda.cuInit(0)[0]:
            return None
    except (ImportError, RuntimeError):
        return None
    attributes = (getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names)
    answers = [cuda.cuDeviceGetAttribute(attribute, ordinal) for attribute in attributes]
    return None if any(status for status, _ in answers) else tuple(value for _, value in answers)


@cache
def gpu_capability(ordinal: int = 0) -> tuple[int, int] | None:
    found = _gpu_attributes(ordinal, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
    return (found[0], found[1]) if found else None


def fitted_to_gpu(target: Target, ordinal: int) -> Target | None:
    """Returns a target with a GPU's own processors and shared memory, if it runs on that."""
    device, capability = target.device, gpu_capability(ordinal)
    if not (device and capability and device.runs_on(capability)):
        return None
    names = "MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
    processors, shared = _gpu_attributes(ordinal, *names) or (device.processors, 0)
    own = replace(device, processors=processors, shared_bytes=max(shared, device.shared_bytes))
    return replace(target, device=own)


def missing(target: Target) -> list[str]:
    """What this machine lacks to run code for a target."""
    if device := target.device:
        runs = (capability := gpu_capability()) and device.runs_on(capability)
        return [] if runs else ["a GPU of compute capability {}.{}".format(*device.capability)]
    return missing_from_cpu(target.triple, target.features)


def missing_from_cpu(triple: str, needed: Sequence[str]) -> list[str]:
    if triple != HOST_TRIPLE:
        architecture = triple.split("-")[0]
        return [
            triple if HOST_TRIPLE.startswith(architecture) else f"the {architecture} architecture"
        ]
    return [feature for feature in needed if feature not in features()]


def may_mean(target: Target) -> bool:
    """Whether `host` may stand for a target. Zen's `vdpbf16ps` does twice the work of a fused
    multiply-add in the same time. Intel's has not been timed, and is reported to gain nothing."""
    is_slower = "avx512bf16" in target.features and not _is_amd()
    return target.default and not missing(target) and not is_slower


def caches(default: Caches) -> Caches:
    sizes: dict[str, int] = {}
    try:
        for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = (
                (entry / name).read_text().strip() for name in ("level", "type", "size")
            )
            if kind != "Instruction" and size.endswith("K"):
                sizes[level] = int(size[:-1]) * 1024
    except (OSError, ValueError):
        return default
    l1, l2 = sizes.get("1") or default.l1, sizes.get("2") or default.l2
    return Caches(l1, l2, follows_streams=_is_amd())


def _is_amd() -> bool:
    return "sse4a" in features()


def fitted(target: Target, own: Caches) -> Target:
    """With this CPU's caches, units and timing."""
    atoms = tuple(map(_timed, target.atoms))
    return replace(target, caches=own, atoms=atoms, spare_units=_is_amd())


def _timed(atom: Atom) -> Atom:
    """Zen 4 runs a 512-bit instruction as two halves, so a narrow one is nearly twice as quick.
    Zen 5, which has one more feature, does not."""
    in_halves = _is_amd() and "avx512vp2intersect" not in features()
    narrow = atom.name.startswith("fma") and atom.name.endswith(".256")
    return replace(atom, cycles=0.55 * atom.cycles) if in_halves and narrow else atom


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use: its affinity, capped by its cgroups' quotas."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(openmp_cores() or affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(root)]))


def openmp_cores() -> set[int]:
    """Returns the process's cores if OpenMP has bound this thread to some of them, or else none.

    With `OMP_PROC_BIND`, an OpenMP runtime such as PyTorch's divides the process's cores into
    places, and binds the thread that loads it to the first. New threads inherit that binding.
    """
    if sys.platform != "linux" or not any(map(os.environ.get, _OPENMP_BINDINGS)):
        return set()
    with suppress(OSError, AttributeError):  # no /proc, or a runtime older than OpenMP 4.5
        for library in dict.fromkeys(_OPENMP.findall(Path("/proc/self/maps").read_bytes())):
            places = _places(ctypes.CDLL(os.fsdecode(library), os.RTLD_NOLOAD))
            if places and places[0] == os.sched_getaffinity(0):
                return set[int]().union(*places)
    return set()


def _places(openmp: ctypes.CDLL) -> list[set[int]]:
    places: list[set[int]] = []
    for place in range(openmp.omp_get_num_places()):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places


def _quotas(root: Path) -> Iterator[int]:
    """Of this process's cgroups and of all their parents, in either version of cgroups."""
    groups = [("", "/"), ("cpu", "/")]  # a container sees its own as the root
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups += [(name, path) for name in controllers.split(",") if name in ("", "cpu")]
    for controller, path in groups:
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controller else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / str(group).lstrip("/")
            with suppress(OSError, ValueError):  # no such cgroup, or the quota is "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota // period
