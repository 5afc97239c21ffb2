"""Print a plan in forms that need no gpurig. Nothing printed holds a credential."""
