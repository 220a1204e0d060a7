"""Writes the figures of `benchmarks/results` into the manual: `python -m benchmarks.publish`.

In a page, what lies between `<!-- NAME -->` and `<!-- end -->` is replaced. NAME is a table of the
main machine, `TABLE on MACHINE`, or one of the summaries below.
"""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks import results
from benchmarks.chart import MINILM, chart
from benchmarks.tables import MEAN, TABLES, markdown

ROOT = Path(__file__).parent.parent
PAGES = ["docs/benchmarks.md", "README.md"]
MAIN, AMX, OTHERS = "zen3", "emerald-rapids", ["zen4", "ice-lake", "skylake"]


def _span(figures, digits=2):
    return f"{min(figures):.{digits}f} to {max(figures):.{digits}f}" if figures else ""


def _listed(figures, digits=2):
    return ", ".join(f"{figure:.{digits}f}" for figure in figures)


def _name(machine):
    return "{processor}, `{target}`".format(**machine)


def machines(published):
    """A row for each machine and set of versions."""
    runs = defaultdict(list)
    for name in dict.fromkeys([MAIN, *OTHERS, AMX, *sorted(published)]):
        for part in published[name].parts.values():
            versions = ", ".join(" ".join(item) for item in part["versions"].items())
            runs[name, _name(part["machine"]), versions].append(part["date"])
    rows = [
        [f"[{name}](../benchmarks/results/{name}.json)", cpu, ", ".join(sorted({*dates})), versions]
        for (name, cpu, versions), dates in runs.items()
    ]
    return markdown([["Results", "CPU and target", "Date", "Versions"], *rows])


def _summary(machine):
    figures = machine.figures
    return {
        "Speed-up": _name(next(iter(machine.parts.values()))["machine"]),
        "The int8 layer, geometric mean": _listed(figures("int8.layer", "speedup", case=MEAN)),
        "The same at full range": _listed(figures("int8.layer", "full_speedup", case=MEAN)),
        "Run-time int8 weights, over `torch._int_mm`": _span(
            figures("quantized.run_time", "speedup")
        ),
        "float32 with run-time weights, geometric mean": _listed(
            figures("floats.blas", "run_time", case=MEAN)
        ),
        "Int8 MiniLM at the three sizes": _listed(
            figures("models.minilm", *MINILM, case="model_quantized.onnx", threads=1)
        ),
        "Float32 MiniLM at the three sizes": _listed(
            figures("models.minilm", *MINILM, case="model.onnx", threads=1)
        ),
        "Vision and speech in float32, geometric mean": _listed(
            figures("exports.models", "one_speedup", case=MEAN)
        ),
        "Spectral operators over C, in cache": _span(
            figures("spectral.range", "cache_lowest", "cache_highest")
        ),
        "The same from memory": _span(figures("spectral.range", "memory_lowest", "memory_highest")),
    }


def other_cpus(published):
    summaries = [_summary(published[name]) for name in OTHERS]
    return markdown([[title, *(summary[title] for summary in summaries)] for title in summaries[0]])


def headlines(published):
    def span(table, *fields, machine=MAIN, digits=1, **where):
        return _span(published[machine].figures(table, *fields, **where), digits)

    def figure(table, field, machine=MAIN, **where):
        return _listed(published[machine].figures(table, field, **where), 1)

    return HEADLINES.format(
        prefill=figure("llm.rates", "prefill_speedup", machine="zen5", case=MEAN),
        decoding=figure("llm.rates", "decoding_speedup", machine="zen5", case=MEAN),
        eight=span("batches.batches", "eight_speedup", machine="zen5"),
        torch=span("torch.float32", "speedup"),
        int4=span("quantized.grouped", "speedup"),
        minilm=span("models.minilm", *MINILM, case="model_quantized.onnx"),
        int8=span("int8.layer", "speedup"),
        full=span("int8.layer", "full_speedup"),
        constant=span("floats.blas", "constant"),
        run_time=span("floats.blas", "run_time"),
        cache=span("spectral.operators", "cache_xsmm", machine="zen5"),
        memory=span("spectral.operators", "memory_xsmm", machine="zen5"),
        vnni=figure("int8.layer", "full_speedup", machine="zen4", case=MEAN),
        amx=span("amx.products", "int8_speedup", machine=AMX),
        compiling=figure("compile.costs", "minilm_s"),
    )


def precision(published):
    def mean(option):
        figures = published["zen5"].figures(f"precision.{option}", f"{option}_one", case=MEAN)
        return _listed(figures, 1)

    return PRECISION.format(high=mean("high"), int8=mean("int8"))


HEADLINES = """\
- `torch.compile` is {torch} times as fast as with Inductor, in float32.
- Int4 weights in groups of 32 run {int4} times as fast as in ONNX Runtime, and quantized MiniLM \
{minilm} times.
- The fused int8 layer runs {int8} times as fast as the faster of oneDNN and ONNX Runtime. On \
full-range weights, where they saturate and qcc is exact, it is {full}.
- float32 matmul is {constant} times as fast as the faster of OpenBLAS and MKL with constant \
weights, which qcc prepacks and they cannot. Like for like it is {run_time}.
- MiniLM compiles in {compiling} s, and new weights for a graph that is in the cache need no \
compile.

On a Zen 5, language models prefill {prefill} times as fast as in llama.cpp, from the same GGUF \
files. They decode {decoding} times as fast alone, and {eight} times in a batch of eight. \
Spectral-element operators run {cache} times as fast as with libxsmm in cache, and {memory} from \
memory. \
On a Zen 4, with AVX-512 VNNI, the int8 layer's mean is {vnni} even at full range. On an Intel \
Xeon with AMX, a plain int8 product runs {amx} times as fast as in oneDNN."""
PRECISION = """\
**One option makes a float32 model faster.** On a Zen 5, \
`qcc.compile("model.onnx", precision="high")` runs {high} times as fast as ONNX Runtime, with the \
accuracy of a GPU's TF32. With `precision="fast", weights="int8"` transformers run {int8} times as \
fast, with no calibration. See [Precision](docs/precision.md)."""
SUMMARIES = {
    "machines": machines, "other CPUs": other_cpus, "headlines": headlines, "precision": precision,
}  # fmt: skip


def _block(name, published):
    if name in SUMMARIES:
        return SUMMARIES[name](published)
    table, _, machine = name.partition(" on ")
    if not (rows := published[machine or MAIN].rows(table)):
        raise LookupError(f"{machine or MAIN}.json has no table {table}")
    return TABLES[table].markdown(rows)


def filled(page, published):
    def replacement(found):
        return f"<!-- {found[1]} -->\n\n{_block(found[1], published)}\n\n<!-- end -->"

    return re.sub(r"<!-- (?!end )([^\n]+) -->\n.*?<!-- end -->", replacement, page, flags=re.S)


def generated(published):
    """Returns the text of each file that shows figures."""
    pages = {ROOT / name: filled((ROOT / name).read_text(), published) for name in PAGES}
    return pages | {ROOT / "docs/speed.svg": chart(published[MAIN])}


if __name__ == "__main__":
    for path, text in generated(results.published()).items():
        path.write_text(text)
