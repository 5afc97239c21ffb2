"""Which builds a plan holds. Nothing is compiled or fetched."""

import msgspec
import pytest

import gpurig
from gpurig.catalog.packages import all_packages
from gpurig.catalog.recipes import Subject, describe_manual_build, list_proofs, recipe_rows, settings
from gpurig.core.actions import Compile
from gpurig.core.machine import Platform
from gpurig.core.plan import Plan
from gpurig.offers.source import buildable
from tests.support.cli import gpurig as command
from tests.support.machines import NO_AVX, machine, machine_file, plan_for

AMPERE = machine("RTX 3060", driver="580.82.07")


@pytest.fixture
def plan(tmp_path):
    return lambda described, *specs, **options: plan_for(tmp_path, described, *specs, **{"route": None, **options})


def built(plan: Plan) -> dict[str, tuple[str, ...]]:
    return {build.name: build.targets for build in plan.builds}


def test_a_prebuilt_that_fits_is_never_passed_over(plan):
    assert plan(AMPERE, "torch", "torchvision").builds == ()
    assert plan(machine("MI50"), "torch").route == "wheel"


def test_a_dropped_card_gets_rocblas_ahead_of_torch_and_its_companions(plan):
    found = plan(machine("RX 570", system="jammy"), "torch==2.1.2", "torchvision")

    assert built(found) == dict.fromkeys(("rocblas", "torch", "torchvision"), ("gfx803",))
    rocblas, torch, vision = found.builds
    assert (rocblas.source.ref, vision.source.ref) == (f"rocm-{rocblas.version}", "v0.16.2")
    assert "r9nano" in rocblas.recipe.remove[0]
    assert vision.after == (rocblas.key, torch.key)
    assert found.env == {"ROC_ENABLE_PRE_VEGA": "1"}
    purposes = [step.purpose for step in found.steps]
    assert purposes[0] == "build", "what can fail early comes before any change to the system"
    assert "toolkit" in purposes


def test_the_rocm_is_the_one_on_the_system_or_one_that_exists_for_it(plan):
    present = plan(machine("RX 570", system="jammy", rocm={"version": "6.2.2"}), "torch")
    assert (present.builds[0].version, present.packages[0].variant) == ("6.2.2", "rocm6.2")
    assert "toolkit" not in [step.purpose for step in present.steps]
    assert plan(machine("RX 570", system="focal"), "torch").packages[0].variant == "rocm6.1"


@pytest.mark.parametrize(
    ("described", "specs", "options", "cause"),
    [
        (machine("MI50"), ["torch==1.7.1"], {"route": "source"}, "toolkit-not-found"),
        (machine("RX 570", system="jammy"), ["torch"], {"no_system": True}, "toolkit-not-found"),
        (machine("RTX 4080"), ["torch"], {"no_system": True, "route": "source"}, "driver-not-loaded"),
        (AMPERE, ["tensorflow==1.15.5"], {"route": "source"}, "gpu-arch-not-in-build"),
        (AMPERE, ["torch==2.3.9"], {"route": "source"}, "no-matching-wheel"),
        (AMPERE, ["torch==2.1.2"], {"route": "source", "python": "3.13"}, "no-matching-wheel"),
        (AMPERE, ["jax"], {"route": "source"}, "no-matching-wheel"),
        (machine(), ["torch"], {"route": "source", "device": "cuda"}, "unknown-gpu"),
        (machine("T4", driver="580.82.07"), ["torch", "flash-attn"], {"route": "wheel"}, "gpu-arch-not-in-build"),
        (machine(), ["torch", "apex"], {}, "gpu-arch-not-in-build"),
    ],
)
def test_a_build_has_to_fit_too(plan, described, specs, options, cause):
    found = plan(described, *specs, **options)
    assert (found.route, found.findings[0].cause) == ("none", cause)


@pytest.mark.parametrize(
    ("card", "driver", "spec", "targets", "tools"),
    [
        ("RTX 3060", "470.256.02", "tensorflow==2.4.*", ("sm_86",), {"cuda": "11.1", "bazel": "3.1.0", "gcc": "9"}),
        ("RTX 4080", "550.54.14", "tensorflow==2.10.*", ("sm_89",), {"cuda": "11.8", "bazel": "5.1.1"}),
        ("RTX 4080", "550.54.14", "torch==1.12.1", ("sm_86",), {"cuda": "11.6"}),
        ("K40", "470.256.02", "torch==2.5.1", ("sm_35",), {"cuda": "11.8", "cudnn": "8.5"}),
        ("GTX 1060", "440.33.01", "tensorflow==2.1.*", ("sm_61",), {"cuda": "10.1", "gcc": "7"}),
        ("RTX 5080", "570.133.07", "tensorflow==2.20.0", ("sm_120",), {"hermetic-cuda": "12.8.1", "clang": "18"}),
    ],
)
def test_the_tools_suit_the_gpu_the_driver_and_each_other(plan, card, driver, spec, targets, tools):
    module = "open" if card == "RTX 5080" else "proprietary"
    found = plan(machine(card, system="focal", driver=driver, module=module, flags=NO_AVX), spec, route="source")

    (build,) = found.builds
    assert (build.targets, build.march, build.glibc, found.driver) == (targets, "nehalem", "2.17", None)
    assert tools.items() <= build.tools.items()


def test_cudnn_stays_below_the_release_that_drops_the_gpu(plan):
    found = plan(machine("GTX 1060", driver="580.82.07"), "torch==2.9.1", route="source")
    libraries = next(step.action.specs for step in found.steps if getattr(step.action, "folder", ""))
    assert "cudnn >=9.1,<9.11" in set(libraries) & set(found.builds[0].recipe.packages)


def test_an_extension_is_compiled_against_the_prebuilt_torch(plan):
    found = plan(AMPERE, "torch==2.7.1", "flash-attn", "apex")

    assert (found.route, built(found)) == ("wheel", {"flash-attn": ("sm_80",), "apex": ("sm_86",)})
    assert found.builds[1].source.location.endswith("/NVIDIA/apex")
    action = next(step.action for step in found.steps if isinstance(step.action, Compile))
    assert action.build.tools["cuda"].replace(".", "") == found.packages[0].variant.removeprefix("cu")
    assert "2.7.1" in (action.torch.builds or action.torch.vendor_builds)[0]


@pytest.mark.parametrize(
    ("card", "version", "targets"),
    [
        ("T4", "1.0.9", ("sm_75",)),
        ("RTX 3060", "1.0.9", ("sm_80",)),
        ("T4", "2.3.6", None),
        ("RTX 5080", "2.6.3", None),
        ("RTX 5080", "2.7.3", ("sm_120",)),
    ],
)
def test_the_gpus_that_flash_attn_serves_depend_on_its_release(plan, card, version, targets):
    found = plan(machine(card, driver="580.82.07", module="open"), "torch==2.7.1", f"flash-attn=={version}")
    assert built(found).get("flash-attn") == targets
    assert (found.route == "none") == (targets is None)


def test_apex_for_rocm_is_amds_and_needs_the_systems_hipcc(plan):
    found = plan(machine("MI210", system="jammy"), "torch==2.5.1", "apex")
    assert (found.builds[0].source.location.endswith("/ROCm/apex"), found.builds[0].source.ref) == (
        True,
        "release/1.5.0",
    )
    assert "toolkit" in [step.purpose for step in found.steps]


def test_the_key_follows_the_target_and_not_the_rest_of_the_machine(plan):
    def key(described) -> str:
        return plan(described, "torch==2.6.0", route="source").builds[0].key

    assert key(AMPERE) == key(machine("RTX 3060", driver="570.86.16", memory_bytes=2**33))
    assert key(AMPERE) != key(machine("T4", driver="580.82.07"))
    assert key(AMPERE) != key(machine("RTX 3060", driver="580.82.07", flags=NO_AVX))


def test_a_plan_with_builds_survives_the_journal(plan):
    found = plan(machine("RX 570", system="jammy"), "torch", "torchvision")
    again = msgspec.json.decode(msgspec.json.encode(found), type=Plan)
    assert [build.key for build in again.builds] == [build.key for build in found.builds]


def test_it_says_the_cost_and_how_far_the_recipe_was_run_before_it_asks(tmp_path):
    file = machine_file(tmp_path / "m.json", "T4", driver="550.54.14")
    ran = command("build", "tensorflow==2.12.*", "--machine", file, code=5)
    assert all(words in ran.stdout for words in ("hours", "of disk", "of memory", "has never been run"))
    assert not (tmp_path / "cache" / "builds").exists()


def test_optional_parts(tmp_path):
    arguments = ["--route", "source", "--machine", machine_file(tmp_path / "m.json"), "--with", "opencv", "--json"]
    recipe = command("plan", "torch==1.7.1", *arguments).json["builds"][0]["recipe"]
    assert recipe["variables"]["USE_OPENCV"] == "1"
    assert "no optional part opencv" in command("plan", "torch==2.9.1", *arguments, code=2).stderr


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_every_release_has_a_complete_recipe_for_every_device(framework):

    releases = buildable(framework, Platform("linux", "x86_64"))
    assert releases[0].version.startswith({"torch": "1.7", "tensorflow": "1.13"}[framework])
    for release in releases:
        recipe = settings(Subject(name=framework, version=release.version, device="cuda"))
        assert recipe.toolkits and recipe.cudnn and recipe.git and recipe.gcc != ".." and recipe.core_hours


def test_every_recipe_row_gives_something():
    for name in all_packages():
        for row in recipe_rows(name):
            assert row.gives, row.source


def test_the_library_plans_builds_too(tmp_path):
    file = machine_file(tmp_path / "m.json")
    assert gpurig.plan("torch", machine=file, route="source").builds[0].variant == "cpu"


def test_a_target_without_avx_gets_no_kernels_for_it(plan):
    def flags(described) -> tuple[str, ...]:
        return plan(described, "torch==2.6.0", route="source").builds[0].recipe.flags

    assert "-DCXX_AVX2_FOUND=OFF" in flags(machine(flags=NO_AVX))
    assert "-DCXX_AVX2_FOUND=OFF" not in flags(machine())


def test_jax_from_source_compiles_jaxlib_and_takes_jax_from_the_index(plan):
    found = plan(machine(flags=NO_AVX), "jax==0.9.2", route="source")

    (build,) = found.builds
    assert (build.source.ref, build.march, found.packages[0].distribution) == ("jax-v0.9.2", "nehalem", "jaxlib")
    (install,) = [step.action for step in found.steps if getattr(step.action, "built", ())]
    assert "jax==0.9.2" in install.builds
    assert plan(machine(system="el7", flags=NO_AVX), "jax==0.9.2", route="source").route == "none"


def test_every_proof_says_what_ran_and_every_recipe_is_listed():
    proofs = list_proofs()
    assert all(bool(each.tested) == (each.proof != "never") for each in proofs)
    assert {"torch", "jax", "apex", "llama-cpp-python"} <= {each.name for each in proofs}


def test_the_plan_says_what_the_proof_rests_on_or_what_was_finished_instead(plan):
    def remark(described, spec) -> str:
        found = plan(described, spec, "torchvision", route="source")
        return next(each.summary for each in found.findings if each.summary.startswith("The recipe for torchvision"))

    assert settings(Subject(name="torchvision", version="0.21.0")).tested in remark(machine(), "torch==2.6.0")
    assert "never been run" in remark(machine(), "torch==2.9.1")
    assert "It was finished for 0.21 (cpu) and 0.21 (cuda)" in remark(machine(), "torch==2.9.1")


def test_a_device_that_gpurig_cannot_compile_for_gets_the_flags():
    assert "-DGGML_METAL=ON" in describe_manual_build("llama-cpp-python", "mps")
    assert describe_manual_build("flash-attn", "mps") is None


@pytest.mark.network
def test_xformers_is_compiled_from_the_newest_archive_that_has_kernels(tmp_path):
    ampere = machine_file(tmp_path / "m.json", "RTX 3060", driver="580.82.07")
    (build,) = command("plan", "torch", "xformers", "--compile", "xformers", "--machine", ampere, "--json").json[
        "builds"
    ]
    assert (build["version"], build["source"]["kind"]) == ("0.0.35", "archive")
