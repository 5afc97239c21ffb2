cc_binary(name = "core.so", srcs = ["core.cc"], linkshared = True)

# Where a test names a gate, the build waits here, after the compiler, until that file is gone.
genrule(
    name = "gate",
    srcs = ["core.so"],
    outs = ["passed"],
    cmd = """
        if [ -e "$$GATE" ]; then touch "$$GATE.reached"; fi
        while [ -e "$$GATE" ]; do sleep 0.2; done
        touch $@
    """,
    local = True,
)

sh_binary(name = "build_pip_package", srcs = ["package.sh"], data = ["core.so", "passed"])
