"""The steps that let people open the GPU's device files."""

from gpurig.model.system_actions import JoinGroups, SetOptions, WriteFiles
from gpurig.model.wording import listed
from gpurig.planning.system.site import Site

# Numbered to run before the distribution's own rule, which overrides the group where there is one.
_KFD_RULE = {"/etc/udev/rules.d/40-gpurig-kfd.rules": 'SUBSYSTEM=="kfd", KERNEL=="kfd", GROUP="video", TAG+="uaccess"'}
_OPEN_RULE = {
    "/etc/udev/rules.d/70-gpurig-everyone.rules": 'SUBSYSTEM=="kfd", MODE="0666"\nKERNEL=="renderD*", MODE="0666"'
}


def grant(site: Site) -> tuple[str, ...]:
    """Gives the groups that the user is to join. These steps work on any distribution."""
    wanted = site.wanted
    usual = ("render", "video") if wanted.vendor == "amd" else ("video",)
    groups = tuple(dict.fromkeys((*site.machine.gpu_groups, *usual)))
    if wanted.access and wanted.vendor == "amd":
        site.add("permission", "Give /dev/kfd a group, by a udev rule", WriteFiles(files=_KFD_RULE, refresh="udev"))
    if wanted.access:
        site.add("permission", f"Add you to the groups {listed(groups)}", JoinGroups(groups=groups))
    if wanted.future_users and site.base and site.distribution.manager == "apt":
        options = {"ADD_EXTRA_GROUPS": "1", "EXTRA_GROUPS": " ".join(groups)}
        action = SetOptions(path="/etc/adduser.conf", options=options, lists=("EXTRA_GROUPS",))
        site.add("permission", f"Have adduser put future users in {listed(groups)}", action)
    elif wanted.future_users and wanted.vendor == "amd":
        # useradd has no such setting in the releases that these distributions ship.
        summary = "Open the GPU to every account, present and future, by a udev rule"
        site.add("permission", summary, WriteFiles(files=_OPEN_RULE, refresh="udev"))
    elif wanted.future_users:
        site.note(
            "device-permission",
            "--future-users changes nothing here.",
            "Where NVIDIA's devices have a group, add each user.",
        )
    return groups if wanted.access else ()
