"""The values that the IR is described in: index expressions, shapes, dtypes, layouts, schedules."""
