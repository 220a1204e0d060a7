"""What steps of a few rows have lately cost."""

from collections import deque
from statistics import median_low

_SAMPLES, _LIFETIME = 5, 128
"""So many times are kept for each count of rows, for so many steps."""
_USUAL_ROW = 0.08
"""Until it is measured, a further row is taken to cost this share of reading the weights."""


class StepCosts:
    def __init__(self) -> None:
        self.sequences = 1
        """How many shared the last step."""
        self._steps = 0
        self._samples: dict[int, deque[float]] = {}
        self._usual: dict[int, tuple[int, float]] = {}
        """For each count of rows, when it was last measured, and its seconds."""

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        self.sequences, self._steps = sequences, self._steps + 1
        fresh = {n: own for n, own in self._usual.items() if self._steps - own[0] < _LIFETIME}
        if rows not in fresh:
            self._samples[rows] = deque(maxlen=_SAMPLES)
        self._samples[rows].append(seconds)
        self._usual = fresh | {rows: (self._steps, median_low(self._samples[rows]))}

    def seconds(self, rows: int) -> float | None:
        if not (usual := self._usual):
            return None
        nearest = min(usual, key=lambda known: (abs(known - rows), known))
        return usual[nearest][1] * (1 + _USUAL_ROW * rows) / (1 + _USUAL_ROW * nearest)
