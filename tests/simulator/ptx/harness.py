"""Wraps a few lines of PTX in a kernel and runs it."""

import numpy as np

from qcc.simulator import Memory, Module

# %t is the thread, %a and %b its 16 bytes of input and output, %s its 16 bytes of shared memory.
KERNEL = """.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 pool[];
.visible .entry k(.param .u64 input, .param .u64 output) DIRECTIVES
{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %s, %pool; .reg .b64 %d<16>, %a, %b;
ld.param.u64 %a, [input]; ld.param.u64 %b, [output]; mov.u32 %t, %tid.x; mov.u32 %pool, pool;
mad.wide.u32 %a, %t, STRIDE, %a; mad.wide.u32 %b, %t, STRIDE, %b; mad.lo.u32 %s, %t, 16, %pool;
BODY
ret;
}
"""


def upload(memory, array, offset=0):
    address = memory.allocate(array.nbytes, offset)
    memory.write(address, np.ascontiguousarray(array).view(np.uint8))
    return address


def run(body, data=None, threads=64, grid=1, shared=8192, directives=""):
    """Returns the output and the statistics. `data` and the output have a row for each thread."""
    data = np.arange(threads * 4, dtype=np.uint32).reshape(-1, 4) if data is None else data
    text = KERNEL.replace("STRIDE", str(data[0].nbytes)).replace("DIRECTIVES", directives)
    module, memory = Module(text.replace("BODY", body)), Memory()
    module.step_limit = 5000
    addresses = [upload(memory, data), memory.allocate(data.nbytes)]
    statistics = module.launch("k", grid, len(data), shared, addresses, memory)
    output = memory.read(addresses[1], data.nbytes, allow_uninitialized=True)
    return output.view(data.dtype).reshape(data.shape), statistics


def apply(mnemonic, columns, widths):
    """One instruction's results on columns of bits. The last width is the result's."""
    names = [{1: "%p", 16: "%h", 32: "%r", 64: "%d"}[w] + str(i) for i, w in enumerate(widths)]
    lines = []
    for index, (name, width) in enumerate(zip(names[:-1], widths, strict=False)):
        lines.append(
            f"ld.global.b{max(width, 16)} {name if width > 1 else '%h7'}, [%a+{8 * index}];"
        )
        lines += [f"setp.ne.b16 {name}, %h7, 0;"] if width == 1 else []
    sources = [*names[:3], str(columns[3][0])] if mnemonic == "lop3.b32" else names[:-1]
    lines.append(f"{mnemonic} {', '.join([names[-1], *sources])};")
    if widths[-1] == 1:
        lines.append(f"selp.b16 %h7, 1, 0, {names[-1]}; st.global.b16 [%b], %h7;")
    else:
        lines.append(f"st.global.b{widths[-1]} [%b], {names[-1]};")
    return run("\n".join(lines), np.array(columns, np.uint64).T)[0][:, 0]
