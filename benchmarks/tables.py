"""How each table is shown. A benchmark gives its rows, as dicts of numbers and labels."""

from dataclasses import dataclass
from statistics import geometric_mean
from string import Formatter

MEAN = "Geometric mean"


@dataclass(frozen=True)
class Table:
    columns: dict[str, str | tuple[str, ...]]
    """Each heading's format string. Of several, a cell takes the first whose fields its row has."""
    transposed: bool = False

    @property
    def fields(self):
        return {f for column in self.columns.values() for t in _choices(column) for f in _fields(t)}

    def markdown(self, rows):
        """Leaves out the columns for which no row has a figure."""
        if unknown := {field for row in rows for field in row} - self.fields:
            raise ValueError(f"no column shows {', '.join(sorted(unknown))}")
        first, *others = (
            [heading, *(_cell(column, row) for row in rows)]
            for heading, column in self.columns.items()
        )
        columns = [first, *(column for column in others if any(column[1:]))]
        return markdown(columns if self.transposed else zip(*columns, strict=True))


def markdown(lines):
    headings, *body = lines
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join("| " + " | ".join(line) + " |" for line in (headings, rule, *body))


def _choices(column):
    return [column] if isinstance(column, str) else column


def _fields(template):
    return {field for _, field, _, _ in Formatter().parse(template) if field}


def _cell(column, row):
    return next((t.format(**row) for t in _choices(column) if _fields(t) <= row.keys()), "")


def label(*parts):
    return ", ".join(map(str, parts))


def with_mean(rows, *fields):
    """Adds a row with the geometric mean of each of these fields."""
    means = {field: geometric_mean(row[field] for row in rows) for field in fields}
    return [*rows, {"case": MEAN} | means]


def _figures(heading, formats):
    """A table of one row, which is shown as a list of figures."""
    return Table({heading: ""} | formats, transposed=True)


def _rates(name):
    speedup = f"{{{name}_speedup:.2f}}"
    return f"{{{name}:.1f}} / {{{name}_peer:.1f}} = {speedup}", speedup


def _time(name):
    speedup = f"{{{name}_speedup:.2f}}×"
    return f"{{{name}_ms:.1f}} ms, {speedup}", speedup


def _gops(name):
    speedup = f"{{{name}_speedup:.2f}}"
    return f"{{{name}_gops:.0f}} ({{{name}_share:.0%}}), {speedup}", speedup


def _threads(name):
    return f"{{{name}_one:.2f}}, {{{name}_two:.2f}}"


def _torch(heading):
    return Table({
        heading: "{case}", "Eager ms": "{eager_ms:.1f}", "Inductor ms": "{inductor_ms:.1f}",
        "qcc ms": "{qcc_ms:.1f}", "Speed-up": "{speedup:.2f}",
    })  # fmt: skip


_INT4 = {
    "m, k, n": "{case}", "qcc µs": "{qcc_us:.0f}", "MatMulNBits µs": "{peer_us:.0f}",
    "Speed-up": "{speedup:.2f}",
}  # fmt: skip
_OVER_C = {"qcc ms": "{qcc_ms:.2f}", "C ms": "{c_ms:.2f}", "Speed-up": "{speedup:.2f}"}
_CONVOLUTIONS = {
    "Channels first, over ONNX Runtime": "{first_speedup:.2f}",
    "Channels last, over oneDNN": "{last_speedup:.2f}", "Best over best": "{best_speedup:.2f}",
}  # fmt: skip

TABLES = {
    "peaks.core": _figures("One core's limit", {
        "float32": "{float32_gflops:.0f} GFLOPS", "int8": "{int8_gops:.0f} GOPS",
    }),
    "llm.rates": Table({
        "qcc / llama.cpp": "{case}", "Prefill": _rates("prefill"), "Decoding": _rates("decoding"),
        "Prefill, of its limit": "{prefill_share:.0%}",
        "Decoding, of reading": "{decoding_share:.0%}",
    }),
    "llm.start": Table({
        "Start": "{case}", "The file, MiB": "{file_mib:.0f}",
        "Cold": "{cold_s:.1f} s, {cold_mib:.0f} MiB",
        "Cached": "{cached_s:.2f} s, {cached_mib:.0f} MiB",
    }),
    "files.files": Table({
        "File": "{case}", "ONNX Runtime, ms": "{peer_ms:.2f}",
        "Exact, one thread": "{exact_one:.2f}",
        "Two": "{exact_two:.2f}", "Its difference": "{exact_error:.0e}",
        "High, one thread": "{high_one:.2f}", "Two threads": "{high_two:.2f}",
        "Difference": "{high_error:.0e}", "Compile, s": "{compile_s:.1f}",
    }),
    "batches.batches": Table({
        "A step": "{case}", "One row, ms": "{one_ms:.1f}", "Two, over one": "{rows2:.2f}",
        "Four": "{rows4:.2f}", "Eight": "{rows8:.2f}",
        "Eight sequences: qcc / llama.cpp": _rates("eight"), "Over one sequence": "{over_one:.1f}",
    }),
    "batches.drafts": Table({
        "Text": "{case}", "Plain": "{plain:.1f}", "Drafted": "{drafted:.1f}",
        "Tokens in a step": "{per_step:.2f}", "Speed-up": "{speedup:.2f}",
    }),
    "batches.long": Table({
        "Model and cache": "{case}", "Prefill from 0": "{first:.0f}", "From 3500": "{middle:.0f}",
        "Decoding after 8000": "{decoding:.1f}", "Of reading": "{share:.0%}",
    }),
    "batches.sampling": Table({"Sampling 250,000 logits": "{case}", "µs": "{us:.0f}"}),
    "primitives.summary": Table({
        "Interface": "{case}", "Draws": "{count}", "Geometric mean": "{mean:.2f}",
        "Lowest": "{lowest:.2f}", "Under 0.9": "{slow}",
    }),
    "primitives.worst": Table({
        "The worst": "{case}", "Draw": "{draw}", "Threads": "{threads}", "µs": "{us:.0f}",
        "Of the limit": "{share:.0%}", "Speed-up": "{speedup:.2f}",
    }),
    "spectral.poisson": Table({
        "Poisson solve": "{case}", "lx": "{lx}", "Steps": "{steps}", "ms": "{ms:.1f}",
        "Over C": "{c:.2f}", "Over libxsmm": "{xsmm:.2f}",
    }),
    "serve.rates": Table({"Tokens a second": "{case}", "Ratio": _rates("rate")}),
    "serve.soak": Table({
        "Requests": "{case}", "Answers that differ": "{wrong}",
        "MB after a quarter": "{early:.0f}", "At the end": "{late:.0f}",
    }),
    "torch.float32": _torch("Float32"),
    "torch.int8": _torch("Int8"),
    "torch.first_call": Table({
        "First call, with empty caches": "{case}", "qcc s": "{qcc_s:.1f}",
        "Inductor s": "{inductor_s:.0f}",
    }),
    "torch-costs.compiling": Table({
        "With empty caches": "{case}", "First call, s": "{first_s:.1f}",
        "Dynamo alone, s": "{dynamo_s:.1f}", "A second length, s": "{second_s:.2f}",
    }),
    "torch-costs.calls": Table({
        "One call, µs": "{case}", "Eager": "{eager_us:.1f}", "Dynamo alone": "{dynamo_us:.1f}",
        'backend="eager"': "{traced_us:.1f}", "qcc": "{qcc_us:.1f}",
    }),
    "int8.layer": Table({
        "m, k, n": "{case}", "oneDNN µs": "{onednn_us:.0f}", "ONNX Runtime µs": "{ort_us:.0f}",
        "qcc µs": "{qcc_us:.0f}", "Speed-up": "{speedup:.2f}",
        "Of the limit": ("{share:.0%} ({bound})", "{share:.0%}"),
        "Full range: µs": "{full_qcc_us:.0f}", "Its speed-up": "{full_speedup:.2f}",
        "Of its limit": ("{full_share:.0%} ({full_bound})", "{full_share:.0%}"),
    }),
    "int8.scaling": Table({
        "m, k, n": "{case}", "Two threads over one": "{speedup:.2f}",
        "Compile s": "{compile_s:.2f}", "Workspace KiB": "{workspace_kib}",
    }),
    "int8.threads": _figures("Two threads over one", {
        "The first shape": "{first:.1f}", "The others": "{lowest:.1f} to {highest:.1f}",
    }),
    "int8.call": _figures("A call", {
        "With one input": "{first_us:.1f} µs", "Each further array": "{further_us:.2f} µs",
    }),
    "older.layer": Table({
        "Target": "{case}", "m, k, n": "{shape}", "int8 µs": "{qcc_us:.0f}",
        "Of the limit": "{share:.0%}", "oneDNN µs": "{peer_us:.0f}",
        "oneDNN's largest error": "{peer_error:.1f}",
        "float32 over OpenBLAS": "{float32_speedup:.2f}",
    }),
    "sweep.shapes": Table({
        "Shapes": "{case}", "Threads": "{threads}", MEAN: "{mean:.2f}",
        "Lowest": "{lowest:.2f} at ({lowest_at})",
    }),
    "sweep.tuner": _figures("The default's speed over the tuned schedule's", {
        MEAN: "{mean:.2f}", "Lowest": ("{lowest:.2f} at ({lowest_at})", "{lowest:.2f}"),
    }),
    "sweep.tiny": _figures("A (1, 64, 64) call", {
        "qcc": "{qcc_us:.1f} µs", "ONNX Runtime": "{peer_us:.1f} µs",
    }),
    "quantized.grouped": Table(_INT4 | {"Of the limit": "{share:.0%}"}),
    "quantized.per_column": Table({"m, k, n": "{case}", "Int4 over int8": "{speedup:.2f}"}),
    "quantized.forms": Table({
        "At (256, 768, 3072)": "{case}", "Time beside the plain layer": "{extra:+.1%}",
    }),
    "quantized.run_time": Table({
        "m, k, n": "{case}", "Weights stored as": "{order}", "qcc µs": "{qcc_us:.0f}",
        "torch._int_mm µs": "{peer_us:.0f}", "Speed-up": "{speedup:.2f}",
    }),
    "formats.linear": Table({
        "Type, k, n": "{case}", "Bytes over the file's": "{bytes:.2f}",
        "One row, µs": "{one_row_us:.0f}", "Of the reading limit": "{share:.0%}",
        "Four rows over one": "{four_rows:.2f}", "256 rows, of plain int8": "{of_int8:.0%}",
    }),
    "experts.routed": Table({
        "Rows, k, n": "{case}", "Routed, µs": "{routed_us:.0f}", "Fixed, µs": "{fixed_us:.0f}",
        "Of the fixed rate": "{share:.0%}",
    }),
    "floats.blas": Table({
        "m, k, n": "{case}", "Faster peer, GFLOPS": "{peer_gflops:.0f}",
        "Constant weights": "{constant:.2f}", "Run-time weights": "{run_time:.2f}",
        "float16": "{float16:.2f}", "bfloat16": "{bfloat16:.2f}",
    }),
    "floats.weight_only": Table(_INT4),
    "floats.tile": Table({
        "m, k, n": "{case}", "Tile kernel µs": "{tile_us:.0f}", "Graph µs": "{graph_us:.0f}",
        "Ratio of speeds": "{speedup:.2f}",
    }),
    "bfloat16.layer": Table({
        "m, k, n": "{case}", "Target": "{target}", "Over fused multiply-adds": "{widened:.2f}",
        "Over eager PyTorch": "{eager:.2f}",
    }),
    "precision.high": Table({
        "Model": "{case}", "Exact": _threads("exact"), '`"high"`': _threads("high"),
        "Its error": "{high_error:.1e}", "TF32's": "{tf32_error:.1e}",
        "OpenVINO in bfloat16": _threads("openvino"), "OpenVINO's error": "{openvino_error:.1e}",
    }),
    "precision.int8": Table({
        "Model": "{case}", "int8": _threads("int8"), "Its error": "{int8_error:.1e}",
        "`quantize_dynamic`": _threads("dynamic"), "That one's error": "{dynamic_error:.1e}",
    }),
    "precision.avx2": Table({"Model": "{case}", '`"high"`': "{high:.2f}", "int8": "{int8:.2f}"}),
    "precision.tasks": Table({
        "The same as exact": "{case}", '`"high"`': "{high} of {count}", "int8": "{int8} of {count}",
    }),
    "older.trained": Table({
        "Weights": "{case}", "m, k, n": "{shape}", "Instruction": "{atom}",
        "Over oneDNN": "{speedup:.2f}", "oneDNN's largest error": "{peer_error:.1f}",
    }),
    "spectral.operators": Table({
        "Operator": "{case}", "lx": "{lx}", "In cache: C": "{cache_c:.2f}",
        "In cache: libxsmm": "{cache_xsmm:.2f}", "In cache: limit": "{cache_share:.0%}",
        "From memory: C": "{memory_c:.2f}", "From memory: libxsmm": "{memory_xsmm:.2f}",
        "From memory: limit": "{memory_share:.0%}",
    }),
    "spectral.range": _figures("Over C", {
        "In cache": "{cache_lowest:.2f} to {cache_highest:.2f}",
        "From memory": "{memory_lowest:.2f} to {memory_highest:.2f}",
    }),
    "recurrences.lstm": Table({
        "Width, steps, batch": "{case}", "qcc, ms": "{qcc:.2f}", "PyTorch, ms": "{pytorch:.2f}",
        "ONNX Runtime, ms": "{onnx_runtime:.2f}", "Over the faster": "{ratio:.2f}",
    }),
    "sums.add_at": Table({"Rows of the table, width": "{case}"} | _OVER_C),
    "sums.cumsum": Table({"A million elements": "{case}"} | _OVER_C),
    "models.minilm": Table({
        "Model": "{case}", "Threads": "{threads}", "1 x 16": _time("short"),
        "1 x 128": _time("long"), "8 x 128": _time("batch"),
    }),
    "models.accuracy": Table({"The int8 model in": "{case}", "Error": "{error:.1%}"}),
    "models.start": Table({
        "From a new process to the first result": "{case}", "Seconds": "{seconds:.2f}",
        "Peak MiB": "{peak_mib:.0f}", "Private MiB, at the end": "{private_mib:.0f}",
    }),
    "models.growth": Table({"Layers": "{layers}", "Compile s": "{seconds:.1f}"}),
    "exports.models": Table({
        "Model": "{case}", "1 thread": _time("one"), "2 threads": _time("two"),
    }),
    "conv.layers": Table({
        "Kind": "{case}", "In, out, size, taps, stride": "{shape}",
        "GOPS, channels first": "{first_gops:.0f}", "GOPS, channels last": "{last_gops:.0f}",
    } | _CONVOLUTIONS),
    "conv.means": Table({"": "{case}"} | _CONVOLUTIONS),
    "attention.prefill": Table({
        "Heads, key heads, tokens, d": "{case}", "1 thread, ms": "{one_ms:.2f}",
        "1 thread, over PyTorch": "{one_speedup:.2f}", "2 threads, ms": "{two_ms:.2f}",
        "2 threads, over PyTorch": "{two_speedup:.2f}",
    }),
    "attention.decode": Table({
        "Heads, key heads, keys, d": "{case}", "µs": "{qcc_us:.0f}", "GB/s": "{gb_per_s:.1f}",
        "Of the reading limit": "{share:.0%}", "2 threads over 1": "{two_threads:.2f}",
    }),
    "compile.costs": _figures("Compiling", {
        "Int8 MiniLM, to the first result": "{minilm_s:.2f} s",
        "One fused int8 layer, after importing the compiler": "{int8_layer_s:.2f} s",
        "3 equal layers": "{few_layers_s:.2f} s",
        "48 equal layers": "{many_layers_s:.2f} s",
        "The 48 layers again, with new weights": "{new_weights_s:.2f} s",
        "Peak private memory, for 1 GiB of mapped weights": "{cold_gib:.2f} GiB",
        "The same, in a second process": "{cached_gib:.2f} GiB",
    }),
    "shipping.costs": _figures("A 768 x 3072 layer", {
        "`import qcc`": "{import_s:.2f} s",
        "Importing, loading and a first call": "{load_s:.2f} s",
        "A cached compile, after `import qcc`": "{cached_ms:.0f} ms",
        "The exported object's time over the program's": "{exported_ratio:.2f}",
        "Compiling and exporting 100 MiB of weights": "{export_s:.1f} s, {export_mib:.0f} MiB",
    }),
    "gpu-calls.python": Table({"A call with two inputs": "{case}", "µs": "{qcc_us:.1f}"}),
    "amx.products": Table({
        "m, k, n": "{case}", "int8": _gops("int8"), "bfloat16": _gops("bfloat16"),
        "int4 in groups of 128": _gops("int4"),
    }),
    "race-layer.layer": Table({
        "m, k, n": "{case}", "qcc µs": "{qcc_us:.1f}", "Triton µs": "{triton_us:.1f}",
        "PyTorch µs": "{pytorch_us:.1f}", "TOPS": "{tops:.0f}", "Of copy bandwidth": "{share:.0%}",
    }),
    "race-layer.copy": _figures("A copy", {"Bandwidth": "{gb_per_s:.0f} GB/s"}),
    "race-hopper.products": Table({
        "Contender": "{case}", "Size": "{size}", "Type": "{dtype}", "TOPS": "{tops:.0f}",
    }),
    "race-int4.one_row": Table({
        "k, n": "{case}", "Contender": "{contender}", "µs": "{us:.1f}",
        "Of copy bandwidth": "{share:.0%}",
    }),
    "race-llm.step": Table({
        "Q4_0, in the shapes of": "{case}", "Tokens a second": "{rate:.0f}",
        "Of copy bandwidth": "{share:.0%}",
    }),
    **dict.fromkeys(("race-attention.causal", "race-wgmma-attention.causal"), Table({
        "Contender": "{case}", "Queries": "{queries}", "µs": "{us:.1f}", "TFLOPS": "{tflops:.0f}",
    })),
    "race-reductions.streams": Table({
        "Of copy bandwidth": "{case}", "qcc": "{qcc:.0%}", "PyTorch": "{eager:.0%}",
        "Inductor": "{inductor:.0%}",
    }),
    "race-torch.feed_forward": Table({"A float16 feed-forward block": "{case}", "µs": "{us:.1f}"}),
}  # fmt: skip
"""By the part that measures each, and its name there."""


def show(part, name, rows):
    print(f"{part}.{name}\n\n{TABLES[f'{part}.{name}'].markdown(rows)}\n", flush=True)
