"""The doctor's checks. Each module looks at one layer of the stack; gpurig.jobs.doctor walks them from the bottom."""
