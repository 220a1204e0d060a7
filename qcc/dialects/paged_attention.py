"""Attention for a batch of sequences, whose keys and values lie in pages."""

from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Flag
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, I8, I16, I32
from qcc.symbolic.memory import Memory


@irdl_op_definition
class PagedAttentionOp(Op):
    """Computes causal `qcc.attention` for each of some sequences.

    %y = qcc.paged_attention %q, %k, %v, %scale, %pages, %spans : !qcc.tensor<f32[8, n, 64]>

    q is (heads, queries, d), and k and v are (pages, heads, keys of a page, d). A sequence has a
    row of `pages`, and one of `spans`: its first query, its count of queries, and its count of
    keys. All of those are clamped, so no data can make it leave its arrays. The spans must cover
    the queries once. A cap and sinks may follow, as for `qcc.attention`.

    k and v may be i8 or i16 codes, with two last operands that have a step for each key and value.
    With `integers`, queries and weights are rounded to i16 too. Then d times the square of a key's
    code must fit i32, and a value's code is at most 4095.
    """

    name = "qcc.paged_attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    scale = operand_def(TensorType)
    pages = operand_def(TensorType)
    spans = operand_def(TensorType)
    others = var_operand_def(TensorType)
    window = opt_prop_def(Exprs)
    integers = opt_prop_def(Flag)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* window? integers? :"

    @property
    def cap(self) -> SSAValue | None:
        return next(iter(self._of_rank(0)), None)

    @property
    def sinks(self) -> SSAValue | None:
        return next(iter(self._of_rank(1)), None)

    @property
    def steps(self) -> list[SSAValue]:
        return self._of_rank(3)

    def _of_rank(self, rank: int) -> list[SSAValue]:
        return [value for value in self.others if len(memory_of(value).shape) == rank]

    @property
    def group(self) -> int:
        """How many heads of q share one of k."""
        return shapes.attention_group(memory_of(self.q).shape, memory_of(self.k).shape) or 0

    @property
    def page_size(self) -> int:
        return memory_of(self.k).shape[2].constant or 0

    def check(self) -> None:
        q, k, v, pages = (memory_of(value).shape for value in (self.q, self.k, self.v, self.pages))
        expect((len(q), len(k), len(v), len(pages)) == (3, 4, 4, 2), "the ranks are 3, 4, 4 and 2")
        expect(self.group and k[:-1] == v[:-1] and q[-1] == k[-1], "the shapes do not match")
        expect(
            shapes.is_page_size(k[2]), f"a page has a static multiple of {shapes.PAGE_UNIT} keys"
        )
        fits = (shapes.is_attention_depth(d, shapes.DEEPEST_ATTENTION) for d in (k[-1], v[-1]))
        expect(all(fits), f"d is static, from 1 to {shapes.DEEPEST_ATTENTION}")
        expect(memory_of(self.result).shape == (*q[:-1], v[-1]), "the result has v's d")
        floats = map(dtype_of, (self.q, self.result))
        expect(all(t in shapes.ATTENTION_DTYPES for t in floats), "it takes floats up to 32 bits")
        stored = (I8, I16) if self.steps else shapes.ATTENTION_DTYPES
        expect({dtype_of(self.k), dtype_of(self.v)} <= set(stored), "only codes have steps")
        wanted = [Memory(F32, k[:-1])] * 2 * bool(self.steps)
        expect(list(map(memory_of, self.steps)) == wanted, "each key and value has an f32 step")
        in_pairs = self.steps and q[-1].divisor % 2 == 0
        expect(in_pairs or not self.integers, "`integers` takes codes, in whole pairs")
        spans = Memory(I32, (pages[0], *shapes.static([3])))
        expect(dtype_of(self.pages) == I32 and memory_of(self.spans) == spans, "the tables are i32")
        count = len(self.steps) + bool(self.cap) + bool(self.sinks)
        expect(len(self.others) == count, "it has one cap and one tensor of sinks at most")
        expect(not self.sinks or memory_of(self.sinks) == Memory(F32, q[:1]), "a head has one sink")
        for number in filter(None, (self.scale, self.cap)):
            expect(memory_of(number) == Memory(F32, ()), "a scale or a cap is one f32")
