"""The gpurig command, and python -m gpurig."""

import gc


def main() -> None:
    # Start-up makes many objects and no garbage, so collecting at the usual rate only costs time.
    gc.set_threshold(100_000)
    from gpurig.cli.main import main

    main()


if __name__ == "__main__":
    main()
