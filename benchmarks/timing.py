"""Machines are noisy, so contenders take turns and each keeps its best round."""

import time

ROUND_SECONDS = 0.02


def race(contenders, rounds=15, rest=0.0):
    """Seconds for one call of each. `rest` lets a contender's spinning threads go to sleep."""
    repeats = {name: _repeats(call) for name, call in contenders.items()}
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(rest)
            call()  # bring its weights back into the caches that the others took over
            best[name] = min(best[name], _time(call, repeats[name]))
    return best


def _repeats(call):
    call()
    return max(2, int(ROUND_SECONDS / _time(call, 2)))


def _time(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def table(headings, rows):
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
