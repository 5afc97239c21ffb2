# What to install, as on the command line, and where.
gpurig_specs: [torch]
gpurig_env: .venv
gpurig_options: []

# How to start gpurig on the hosts. Where this does not answer, gpurig_source is installed with install.sh.
gpurig_command: [.local/bin/gpurig]
# A wheel on the control machine, or a git+ URL that the hosts can reach.
gpurig_source: ""

# Whether a host may be rebooted once its driver is in place.
gpurig_reboot: false

# A folder on the control machine that gets each host's machine file, for `gpurig plan --machine FOLDER`.
gpurig_machine_files: ""
