"""python -m gpurig"""

from gpurig.cli.main import main

main()
