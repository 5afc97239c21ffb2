"""Group membership as sh."""

from gpurig.model.system_actions import JoinGroups, LogInAgain
from gpurig.planning.shell.lowered import Lowered, quote


def join_groups(action: JoinGroups) -> Lowered:
    lacking = f'$(lacking_groups "$(id -nG -- "$user")" {quote(*action.groups)})'
    do = [
        "user=$(gpu_user)",
        f'[ -z "$user" ] || for group in {lacking}; do',
        '  keep_record joined "$user:$group"',
        '  gpasswd -a "$user" "$group"',
        "done",
    ]
    undo = [
        'while IFS=: read -r user group; do gpasswd -d "$user" "$group" || true; done <"$STATE/joined"',
    ]
    return Lowered(
        check=f'user=$(gpu_user)\n[ -z "$user" ] || [ -z "{lacking}" ]',
        do="\n".join(do),
        commands=(f'sudo usermod -aG {quote(",".join(action.groups))} "$USER"',),
        save=': >"$STATE/joined"',
        undo="\n".join(undo),
    )


def log_in_again(action: LogInAgain) -> Lowered:
    return Lowered(
        check=f'[ "$(id -u)" = 0 ] || [ -z "$(lacking_groups "$(id -nG)" {quote(*action.groups)})" ]',
        do="stop_with 10 paused 'Your new groups count only from your next login.' \\\n"
        "  'Log out and in again, or reboot; then run `gpurig resume`.'",
        commands=("Log out, and in again",),
        pauses=True,
    )
