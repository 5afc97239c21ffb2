# shellcheck shell=sh disable=SC2016,SC2034,SC2046,SC2086,SC2317
# A bundle holds a partial copy of each repository under $BUNDLE/mirror, and in $BUNDLE/sources a line for each:
# ID|PRIORITY|HOTFIXES|KEYS|PACKAGES. dnf_bundle.sh or zypper_bundle.sh supplies the rest of what is called here.

# Not in /tmp, which may be too small for a toolkit.
private_folder() {
  WORK=$(mktemp -d -p /var/tmp) && export GPURIG_WORK="$WORK" && trap 'rm -rf "$WORK"' EXIT
  mkdir "$WORK/repos" "$WORK/keys"
  ln -s "$BUNDLE" "$WORK/bundle"
}

# In a root with this system's settings and keys but no packages, so that every dependency comes along.
begin_gathering() {
  private_folder
  mkdir -p "$WORK/root/etc/pki" "$WORK/root$(repository_folder)"
  for name in dnf yum yum.repos.d zypp products.d os-release pki/rpm-gpg; do
    [ ! -e "/etc/$name" ] || cp -RLT "/etc/$name" "$WORK/root/etc/$name" 2>/dev/null || true
  done
  for key in $(trusted_keys); do rpm -q --qf '%{DESCRIPTION}\n' "$key" >"$WORK/keys/$key"; done
  trust_keys
  use_own_keys
  BUNDLE_OPTIONS=$(root_options)
}

trust_keys() {
  rpm --root "$WORK/root" --initdb
  find "$WORK/keys" -type f -exec rpm --root "$WORK/root" --import {} \;
}

# The managers look for a key's file outside of the root.
use_own_keys() {
  find "$WORK/root$(repository_folder)" -name '*.repo' \
    -exec sed -i "s|file:///etc/pki/rpm-gpg/|file://$WORK/root/etc/pki/rpm-gpg/|g" {} +
}

# gather_source FILE TEXT KEY-FILE KEY-PATH
gather_source() {
  write_file "$WORK/root$1" 600 "$2"
  put_file "$WORK/root$4" 644 <"$3"
  cp "$3" "$WORK/keys/${4##*/}"
  trust_keys
  use_own_keys
}

refresh_lists() {
  prepare_manager
}

gather_packages() (
  list_installed() { :; }
  specs=$(install_specs "$@") || return 1
  simulate_change install $specs >/dev/null || return 1
  download_packages $specs ||
    stop_with 7 download-failed "Cannot fetch $*, or a signature is wrong." 'Check the network and any mirror.'
)

# A package such as epel-release defines the repositories that later ones come from.
gather_definitions() {
  for name; do
    find "$WORK/root/var/cache" -name "$name-[0-9]*.rpm" \
      -exec rpm --root "$WORK/root" --install --force --nodeps --noscripts --notriggers {} +
  done
  use_own_keys
}

as_installed_here() {
  database=$(rpm --eval '%{_dbpath}')
  rm -rf "$WORK/root$database"
  cp -RLT "$database" "$WORK/root$database"
  trust_keys
}

# ID|PRIORITY|HOTFIXES|KEYS of every repository. Only a key that the target can have in a file is named.
defined_repositories() {
  find "$WORK/root$(repository_folder)" -name '*.repo' -exec awk 1 {} + | sed "s|$WORK/root||g" | awk '
    function flush() { if (id != "") print id "|" priority "|" hotfixes "|" substr(keys, 2) }
    /^[#;]/ { next }
    /^\[/ { flush(); id = $0; gsub(/^\[|\].*/, "", id); priority = 99; hotfixes = 0; keys = ""; next }
    /^[^ \t]/ { name = $0; sub(/[ \t]*=.*/, "", name); sub(/^[^=]*=/, "") }
    name == "priority" && NF { priority = $1 + 0 }
    name == "module_hotfixes" && NF { hotfixes = tolower($1) ~ /^(1|yes|true|on)$/ }
    name == "gpgkey" { gsub(/,/, " "); for (n = 1; n <= NF; n++) if ($n ~ /^file:\/\/\/etc\/pki\//) keys = keys "," $n }
    END { flush() }'
}

gather_indexes() {
  defined_repositories | while IFS='|' read -r id settings; do
    [ -n "$(cached_packages "$id")" ] || continue
    mkdir -p "$WORK/bundle/mirror/$id"
    cp -R "$(cached_repository "$id")/repodata" "$WORK/bundle/mirror/$id"
    names=$(rpm -qp --nosignature --qf '%{NAME}-%{VERSION}-%{RELEASE}.%{ARCH},' $(cached_packages "$id"))
    copy_packages "$id" "$WORK/bundle/mirror/$id" >&2
    echo "$id|$settings|${names%,}"
  done >"$BUNDLE/sources"
}

# From here on the manager sees only the bundle, and checks it against keys that are on this system.
use_bundle() {
  private_folder
  export FROM_BUNDLE=yes
  key='file:///etc/pki(/[-_[:alnum:]][-._${}[:alnum:]]*)+'
  grep -xE "[[:alnum:]][-+:._[:alnum:]]*\|[0-9]+\|[01]\|($key(,$key)*)?\|[-+~^,._[:alnum:]]+" "$BUNDLE/sources" |
    while IFS='|' read -r id priority hotfixes keys packages; do
      printf '[%s]\nname=%s\nenabled=1\ngpgcheck=1\npriority=%s\n' "$id" "$id" "$priority" >"$WORK/repos/$id.repo"
      bundled_repository "$id" "$hotfixes" "$keys" "$packages" >>"$WORK/repos/$id.repo"
    done
  point_at_bundle
}
