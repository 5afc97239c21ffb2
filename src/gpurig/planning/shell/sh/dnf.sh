# shellcheck shell=sh disable=SC2086

# dnf waits for its lock by itself. Without a limit of 0, a new kernel would push out the oldest.
run_dnf() {
  dnf --setopt=installonly_limit=0 --setopt=clean_requirements_on_remove=0 --setopt=install_weak_deps=0 \
    ${ALSO_FROM:-} ${BUNDLE_OPTIONS:-} "$@"
}

dnf_change() {
  answer=$1 action=$2
  shift 2
  if [ "$action" = install ]; then
    run_dnf "$answer" install --allowerasing "$@"
  else
    run_dnf "$answer" --disablerepo='*' remove "$@"
  fi
}

list_versions() {
  run_dnf -y -q list --showduplicates "$1" 2>/dev/null | tr -s ' ' '\n' | sed -n 's/^\([0-9]*:\)\{0,1\}\([0-9].*-.*\)/\2/p'
}

exact_spec() {
  printf '%s-%s\n' "$1" "$2"
}

prepare_manager() {
  run_dnf -y -q makecache || true
}

# try_repository ID FILE. One that fails is taken away, so that it breaks nobody's updates.
try_repository() {
  [ -z "${FROM_BUNDLE:-}" ] || return 0 # with no network
  run_dnf -y --disablerepo='*' --enablerepo="$1" --setopt="$1.skip_if_unavailable=0" makecache && return 0
  rm -f "$2"
  repository_failed
}

# Reads the table that dnf shows before it asks. A package that replaces one of another name removes it.
simulate_change() (
  said=$(dnf_change --assumeno "$@" 2>&1) || true
  case $said in
    *'Transaction Summary'* | *'Nothing to do'*) ;;
    *) printf '%s\n' "$said" >&2 && return 1 ;;
  esac
  printf '%s\n' "$said" | awk '
    /^(Installing|Upgrading|Updating|Downgrading|Reinstalling).*:$/ { verb = "install"; next }
    /^Removing.*:$/ { verb = "remove"; next }
    /^[^ ]/ { verb = "" }
    verb && /^  +replacing / { sub(/\.(x86_64|aarch64|i686|noarch)$/, "", $2); if ($2 != last) print "remove", $2; next }
    verb && /^ [^ ]/ { last = $1; print verb, $1 }'
)

apply_change() {
  dnf_change -y "$@"
}
