"""Kernel modules, their signing, and booting, as sh."""

from gpurig.model.system_actions import BootKernel, BuildModule, EnrolKey, MakeSigningKey, Reboot
from gpurig.planning.shell.lowered import Lowered, quote

REBOOT_FLAG = "/run/gpurig-reboot"  # /run is empty after every boot
_GRUB_DROP_IN = "/etc/default/grub.d/zz-gpurig.cfg"


def build_module(action: BuildModule) -> Lowered:
    words = quote(action.module, f"{action.branch}.*" if action.branch else "*", *action.kernels)
    words += " $(newest_kernel)" if action.newest else ""
    return Lowered(
        check="false" if action.afresh else f"has_module {words}",
        do=f"rebuild_module {words}" if action.afresh else f"build_module {words}",
        commands=("dkms status  # and where the module is missing: sudo dkms autoinstall",),
    )


def make_signing_key(action: MakeSigningKey) -> Lowered:
    check, command = f"[ -s {quote(action.certificate)} ]", quote(*action.command)
    do = [
        f"mkdir -p {quote(action.certificate.rpartition('/')[0])}",
        f"{check} || {command}",
        f"chmod o= {quote(action.key)}",
    ]
    return Lowered(check=check, do="\n".join(do), commands=(f"sudo {command}",), files=(action.key, action.certificate))


def enrol_key(action: EnrolKey) -> Lowered:
    command = f"sudo mokutil --import {quote(action.certificate)}"
    console = (
        "reboot, and on the blue screen choose Enroll MOK, Continue and Yes, and type that password. "
        "That screen needs the machine's own keyboard or remote console: SSH cannot reach it"
    )
    known = f"mokutil --test-key {quote(action.certificate)} 2>&1 | grep -q 'is already'"
    fix = f"Run `{command}` and choose a one-time password. Then {console}. Then run `gpurig resume`."
    return Lowered(
        check=f"! built_here {quote(action.module)} || {known}",
        do=f"stop_with 10 paused {quote('Secure Boot loads the module only once its key is enrolled.', fix)}",
        commands=(command, f"Then {console}."),
        pauses=True,
    )


def boot_kernel(action: BootKernel) -> Lowered:
    release, image = quote(action.release), quote(f"/boot/vmlinuz-{action.release}")
    if action.loader == "grubby":
        return Lowered(
            check=f'[ "$(grubby --default-kernel 2>/dev/null)" = {image} ]',
            do=f"grubby --set-default {image}",
            commands=(f"sudo grubby --set-default {image}",),
            save='grubby --default-kernel >"$STATE/default"',
            undo='grubby --set-default "$(cat "$STATE/default")" || true',
        )
    entry = quote(f"gnulinux-{action.release}-advanced-")
    if action.loader == "grub2-set-default":
        return Lowered(
            check=f"grep -qsF {entry} /boot/grub2/grubenv",
            do=f'entry=$(grub_entry /boot/grub2/grub.cfg {release})\ngrub2-set-default "$entry"',
            commands=(f"sudo grub2-set-default …  # the menu entry of {action.release}",),
            save="grub2-editenv list | sed -n 's/^saved_entry=//p' >\"$STATE/default\"",
            undo='grub2-set-default "$(grep . "$STATE/default" || echo 0)"',
        )
    do = [
        f"entry=$(grub_entry /boot/grub/grub.cfg {release})",
        f"write_file {_GRUB_DROP_IN} 644 \"GRUB_DEFAULT='$entry'\"",
        "update-grub",
    ]
    return Lowered(
        check=f"grep -qsF {entry} {_GRUB_DROP_IN}",
        do="\n".join(do),
        commands=(f"Set GRUB_DEFAULT to the menu entry of {action.release}", "sudo update-grub"),
        files=(_GRUB_DROP_IN,),
        refresh="! command -v update-grub >/dev/null || update-grub",
    )


def reboot(action: Reboot) -> Lowered:
    return Lowered(
        check="false" if action.always else f"[ ! -e {REBOOT_FLAG} ]",
        do="stop_with 10 paused 'The change takes effect with the next boot.' \\\n"
        "  'Reboot when it suits you, then run `gpurig resume`.'",
        commands=("sudo reboot",),
        pauses=True,
    )
