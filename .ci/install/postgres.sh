# PostgreSQL and nginx, which the tests start on loopback. Sourced by .ci/run.
install_server() { # PROGRAM, its Debian package, its conda-forge package
  local prefix="${SAGAFLOW_TEST_TOOLS:-$HOME/.cache/sagaflow-ci}/$1"
  if PATH="$PATH:/usr/sbin" command -v "$1" >/dev/null || compgen -G "/usr/lib/postgresql/*/bin/$1" >/dev/null; then
    return
  fi
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$2" >/dev/null
  else
    [ -x "$prefix/bin/$1" ] || micromamba create --yes --quiet --prefix "$prefix" -c conda-forge "$3"
    export PATH="$PATH:$prefix/bin"
  fi
}
install_server initdb postgresql postgresql
install_server nginx nginx nginx
unset -f install_server
