"""Package sources as sh: each is a file of gpurig's own, with its key, and signature checks stay on."""

from urllib.parse import quote as percent_encoded
from urllib.parse import unquote, urlsplit

from gpurig.model.sources import redact
from gpurig.model.system_actions import AddRepository, EnableComponents, EnableStream, LockVersions
from gpurig.planning.shell.lowered import Lowered, quote

_COMPONENTS_LIST = "/etc/apt/sources.list.d/gpurig-components.list"
_VERSION_LOCKS = "/etc/dnf/plugins/versionlock.list"


def one_word(url: str) -> str:
    """A mirror's address is the user's text, and must stay one word of one line."""
    return percent_encoded(url, safe="%/:@[]~+=,!&'()*;")


def apt_key_path(action: AddRepository) -> str:
    return f"/etc/apt/keyrings/gpurig-{action.name}.gpg"


def apt_preferences(action: AddRepository) -> dict[str, str]:
    text = f"Package: *\nPin: {action.pin}\nPin-Priority: {600 if action.preferred else 100}"
    return {f"/etc/apt/preferences.d/gpurig-{action.name}": text} if action.pin else {}


def add_repository(action: AddRepository) -> Lowered:
    url = one_word(action.url)
    return _apt_repository(action, url) if action.manager == "apt" else _rpm_repository(action, url)


def _apt_repository(action: AddRepository, url: str) -> Lowered:
    name, parts = f"gpurig-{action.name}", urlsplit(url)
    public = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    key, sources = apt_key_path(action), f"/etc/apt/sources.list.d/{name}.list"
    where = f"] {public}/ /" if action.suite == "/" else f" arch=amd64] {public} {action.suite} main"
    texts = {sources: f"deb [signed-by={key}{where}"} | apt_preferences(action)
    secret, login = f"/etc/apt/auth.conf.d/{name}.conf", []
    if parts.username:
        entry = f"machine {public} login {unquote(parts.username)} password {unquote(parts.password or '')}"
        login = [f"write_file {quote(secret, '600', entry)}"]
    holds = " && ".join(f"file_holds {quote(path, text)}" for path, text in texts.items())
    do = [
        *_fetch_key(action),
        f'binary_key "$folder/key" | put_file {quote(key)} 644',
        *login,
        *(f"write_file {quote(path, '644', text)}" for path, text in reversed(texts.items())),
        f"try_sources {quote(sources)}",
    ]
    return Lowered(
        check=f"if [ -e {quote(sources)} ]; then [ -s {quote(key)} ] && {holds}\n"
        f"else source_is_known {quote(public)}; fi",
        do="\n".join(do),
        commands=(
            f"curl -fsSL {quote(redact(action.key))} | sudo gpg --dearmor -o {key}",
            f"echo {quote(texts[sources])} | sudo tee {sources}",
        ),
        files=(*texts, key, secret),
        manager="apt",
        download=action.key,
    )


def rpm_definition(action: AddRepository) -> tuple[str, str, str]:
    """The path and the text of its file, and the path of its key."""
    name, url = f"gpurig-{action.name}", one_word(action.url)
    folder = "/etc/zypp/repos.d" if action.manager == "zypper" else "/etc/yum.repos.d"
    key = action.key if action.key.startswith("/") else f"/etc/pki/rpm-gpg/{name}"
    priority = 150 if not action.preferred else 50 if action.pin else 99
    text = f"[{name}]\nname={name}\nbaseurl={url}\nenabled=1\ngpgcheck=1\ngpgkey=file://{key}\npriority={priority}"
    text += "\nautorefresh=1" if action.manager == "zypper" else ""
    return f"{folder}/{name}.repo", text, key


def _rpm_repository(action: AddRepository, url: str) -> Lowered:
    path, text, key = rpm_definition(action)
    name, fetched = f"gpurig-{action.name}", key != action.key
    do = [
        *([*_fetch_key(action), f'put_file {quote(key)} 644 <"$folder/key"'] if fetched else []),
        f"import_key {quote(key)}",
        f"write_file {quote(path, '600' if urlsplit(url).username else '644', text)}",
        f"try_repository {quote(name, path)}",
    ]
    return Lowered(
        check=f"[ -s {quote(key)} ] && file_holds {quote(path, text)}",
        do="\n".join(do),
        commands=(f"sudo rpm --import {quote(redact(action.key))}", f"Write {path}, with baseurl={redact(url)}"),
        files=(path, key) if fetched else (path,),
        save='trusted_keys >"$STATE/keys"',
        undo="forget_keys",
        manager=action.manager,
        download=action.key if fetched else "",
    )


def _fetch_key(action: AddRepository) -> list[str]:
    return [
        "folder=$(mktemp -d) && trap 'rm -rf \"$folder\" ${GPURIG_WORK:-}' EXIT",
        f'fetch_url {quote(action.key)} "$folder/key"',
    ]


def enable_components(action: EnableComponents) -> Lowered:
    lacking = f"lines=$(lacking_sources {quote(*action.components)})"
    do = [
        "refresh_lists",
        f"{lacking} || stop_with 4 repo-misconfigured 'apt can read no source of Debian or Ubuntu.' \\",
        "  'Make `apt-get update` work, then run `gpurig resume`.'",
        'if [ -n "$lines" ]; then',
        # A source's address may hold a password, and then so does its copy.
        "  case $lines in *://*@*) mode=600 ;; *) mode=644 ;; esac",
        f'  {{ cat {_COMPONENTS_LIST} 2>/dev/null || true; echo "$lines"; }} | put_file {_COMPONENTS_LIST} $mode',
        "fi",
    ]
    return Lowered(
        check=f'{lacking} && [ -z "$lines" ]',
        do="\n".join(do),
        commands=(f"Add {' '.join(action.components)} to the distribution's lines in apt's sources",),
        files=(_COMPONENTS_LIST,),
        manager="apt",
    )


def enable_stream(action: EnableStream) -> Lowered:
    path, stream = f"/etc/dnf/modules.d/{action.module}.module", quote(f"{action.module}:{action.stream}")
    return Lowered(
        check=f'[ "$(option_value {quote(path)} stream)" = {quote(action.stream)} ]',
        do=f"run_dnf -y module reset {quote(action.module)}\nrun_dnf -y module enable {stream}",
        commands=(f"sudo dnf module enable {stream}",),
        files=(path,),
        manager="dnf",
    )


def lock_versions(action: LockVersions) -> Lowered:
    pattern = quote(action.pattern)
    return Lowered(
        check=f"grep -qsxF {pattern} {_VERSION_LOCKS}",
        do=f"grep -qsxF {pattern} {_VERSION_LOCKS} || run_dnf -y versionlock add --raw {pattern}",
        commands=(f"sudo dnf versionlock add --raw {pattern}",),
        files=(_VERSION_LOCKS,),
        manager="dnf",
    )
