# shellcheck shell=sh disable=SC2013,SC2046,SC2086
# What every package manager shares. A package is NAME or NAME=GLOB, and lists of them are split into words.
# A dialect supplies list_installed, list_present, list_versions, exact_spec, prepare_manager, simulate_change,
# apply_change and the rest of what is called here.

version_glob() {
  case $1 in
    *=newest) list_versions "${1%%=*}" | sort -V | tail -n 1 ;;
    *=*) printf '%s\n' "${1#*=}" ;;
    *) echo '*' ;;
  esac
}

# Those that are not installed, or not in a matching version.
missing_packages() (
  for package; do
    glob=$(version_glob "$package") found=false
    for version in $(list_installed "${package%%=*}"); do
      if matches_any "$version" "$glob"; then found=true; fi
    done
    $found || printf '%s\n' "$package"
  done
)

has_packages() {
  [ -z "$(missing_packages "$@")" ]
}

# The package as the manager's command line takes it. Fails where no repository has it.
available_spec() (
  glob=$(version_glob "$1")
  for version in $(list_versions "${1%%=*}" | sort -rV); do
    if matches_any "$version" "$glob"; then
      case $1 in *=*) exact_spec "${1%%=*}" "$version" ;; *) printf '%s\n' "$1" ;; esac
      return 0
    fi
  done
  return 1
)

package_not_found() {
  case $1 in
    linux-headers-* | kernel-*devel*)
      stop_with 4 kernel-unsupported "No repository has $1, which building the module needs." \
        "Update the kernel and reboot; then run \`gpurig undo\`, and this command again."
      ;;
  esac
  stop_with 4 repo-misconfigured "No repository of this system has $1." \
    "Check the repositories and run \`gpurig resume\`, or take the earlier steps back with \`gpurig undo\`."
}

install_specs() (
  for package in $(missing_packages "$@"); do
    case $package in
      *=* | linux-headers-*) available_spec "$package" || package_not_found "$package" ;;
      *) printf '%s\n' "$package" ;;
    esac
  done
)

can_install() (
  specs=$(install_specs "$@" 2>/dev/null) || return 1
  [ -z "$specs" ] || simulate_change install $specs >/dev/null 2>&1
)

is_kernel() {
  matches_any "$1" 'linux-image-[0-9]*' 'linux-image-unsigned-[0-9]*' 'linux-modules-[0-9]*' kernel kernel-core \
    kernel-modules kernel-modules-core kernel-default kernel-uek kernel-uek-core
}

# transact install|remove 'GLOBS THAT MAY GO' SPEC...: simulates first, and goes on only if nothing else would go.
transact() {
  verb=$1 may_remove=$2
  shift 2
  [ $# -gt 0 ] || return 0
  if ! changes=$(simulate_change "$verb" "$@"); then
    [ "$verb" = remove ] || for spec; do
      case $spec in /* | *=* | *-[0-9]*.*) ;; *) available_spec "$spec" >/dev/null || package_not_found "$spec" ;; esac
    done
    stop_with 4 package-conflict "The package manager cannot $verb $*." "Mend that, then run \`gpurig resume\`."
  fi
  refused=
  for name in $(printf '%s\n' "$changes" | sed -n 's/^remove //p'); do
    if matches_any "$name" ${OUR_PACKAGES:-}; then continue; fi
    if is_kernel "$name" || ! { matches_any "$name" $may_remove || matches_any "${name%%:*}" $may_remove; }; then
      refused="$refused $name"
    fi
  done
  [ -z "$refused" ] || stop_with 5 package-conflict "That would remove$refused, which the plan did not show." \
    "If they may go, remove them yourself and run \`gpurig resume\`."
  keep_record changes "$changes"
  apply_change "$verb" "$@" || transaction_failed "$verb"
}

transaction_failed() {
  case ${said:-} in
    *'No space left'* | *'enough free space'*) ;;
    *'Bad return status for module build'*) module_failed 'DKMS could not compile the module.' ;;
  esac
  stop_with 4 step-failed "The package manager failed to $1 them." \
    "Mend that and run \`gpurig resume\`, or take it back with \`gpurig undo\`."
}

# packages_named BRANCH GLOB...: the installed ones; with a branch, only those of it by name or by version.
packages_named() (
  branch=$1
  shift
  list_present | while read -r name version; do
    matches_any "${name%%:*}" "$@" || continue
    [ -z "$branch" ] || matches_any "$name=$version" "*-${branch}[-:=x]*" "*=$branch.*" || continue
    printf '%s\n' "$name"
  done | sort -u
)

save_packages() {
  list_present >"$STATE/packages"
  list_configured >"$STATE/configured"
  : >"$STATE/changes"
}

# NAME VERSION of what the step brought in and is still there. An upgrade is no addition; a second kernel-devel is.
added_packages() {
  list_present | awk '
    FILENAME == ARGV[1] { had[$0] = 1; known[$1] = 1; next }
    FILENAME == ARGV[2] { if ($1 == "install") ours[$2] = 1; next }
    { if ($0 in had) beside[$1] = 1; else if ($1 in ours) fresh[$0] = $1 }
    END { for (line in fresh) if (!(fresh[line] in known) || fresh[line] in beside) print line }
  ' "$STATE/packages" "$STATE/changes" -
}

# Whether a kernel that the step brought in is running, or has become the only one.
depends_on_our_kernel() (
  running=$(uname -r) ours=0 all=0
  for line in $(added_packages | tr ' ' =); do
    is_kernel "${line%%=*}" || continue
    # dpkg has the release in the name, and rpm in the version.
    if matches_any "$line" "*-$running=*" "*=${running%.*}" "*=${running%-*}.*"; then return 0; fi
    ours=$((ours + 1))
  done
  for name in $(list_present | grep -E '^(linux|kernel)' | cut -d' ' -f1); do ! is_kernel "$name" || all=$((all + 1)); done
  [ $ours -gt 0 ] && [ $ours = $all ]
)

# NAME VERSION of what undoing takes away. A kernel that the system depends on stays, with its own modules.
removable_packages() {
  if depends_on_our_kernel; then
    added_packages | awk '$1 !~ /^(linux|kernel)/ || $1 ~ /nvidia|headers|devel/'
  else
    added_packages
  fi
}

removal_specs() {
  removable_packages | while read -r name version; do removal_spec "$name" "$version"; done
}

# What someone else installed on top of ours, and would go with it.
later_dependents() (
  specs=$(removal_specs)
  [ -n "$specs" ] || return 0
  ours=$(removable_packages | cut -d' ' -f1)
  for name in $(simulate_change remove $specs 2>/dev/null | sed -n 's/^remove //p'); do
    matches_any "$name" $ours || printf 'the package %s\n' "$name"
  done
)

undo_packages() {
  recover_manager
  if depends_on_our_kernel; then tell_user 'The kernel that came with this step stays: it is running, or the only one.'; fi
  OUR_PACKAGES=$(removable_packages | cut -d' ' -f1)
  transact remove "${FORCE:+*}" $(removal_specs)
  forget_configuration
  restore_removed
}

# In the version that it had, where a repository still has that.
restore_removed() {
  specs=
  for name in $(sed -n 's/^remove //p' "$STATE/changes" | sort -u); do
    version=$(awk -v name="$name" '$1 == name { print $2; exit }' "$STATE/packages")
    if [ -z "$version" ] || has_packages "$name"; then continue; fi
    spec=$(available_spec "$name=$version" || available_spec "$name") || tell_user "No repository has $name to put back."
    specs="$specs $spec"
  done
  transact install '' $specs
}

repository_failed() {
  stop_with 7 repo-misconfigured 'The repository cannot be read, or is not signed with its key.' \
    "Check the network and any mirror, then run \`gpurig resume\`."
}
