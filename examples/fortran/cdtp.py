import qcc
from qcc.ops import sem

field, matrix = qcc.Spec(("nel", 8, 8, 8), "float64"), qcc.Spec((8, 8), "float64")
program = qcc.compile(sem.cdtp, *[field] * 4, *[matrix] * 3, qcc.Spec((8, 8, 8), "float64"))
