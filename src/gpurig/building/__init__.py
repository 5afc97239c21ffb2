"""Compile a planned build into a wheel: its sources, tools, stages and log. `compile.compile_wheel` is the way in."""
