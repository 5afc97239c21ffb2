"""How many jobs a build gets, and how long it then takes."""

from gpurig.model.build import Estimate

# Left for the system, and for bazel's or ninja's own process.
_RESERVE = 2 * 10**9


def jobs_for(estimate: Estimate, cores: int | None, memory_bytes: int | None) -> int:
    """One per core, as far as the memory holds them."""
    held = (memory_bytes - _RESERVE) // estimate.job_bytes if memory_bytes and estimate.job_bytes else None
    return max(1, min(cores or 1, held if held is not None else cores or 1))


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    if minutes < 90:
        return f"{minutes} minute{'s' * (minutes > 1)}"
    return f"{minutes / 60:.0f} hours"
