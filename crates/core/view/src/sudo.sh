#!/bin/sh
# Gabion's stand-in for sudo, for a user who may write everywhere already.
user='' shell=''
while [ $# -gt 0 ]; do
  case $1 in
    --) shift; break ;;
    -u | --user) user=$2; shift ;;
    -u?*) user=${1#-u} ;;
    --user=*) user=${1#*=} ;;
    -g | -p | -C | -D | -h) shift ;;
    -i | -s | --login | --shell) shell=${SHELL:-/bin/sh} ;;
    -*) ;;
    *=*) export "${1?}" ;;
    *) break ;;
  esac
  shift
done
[ $# -gt 0 ] || set -- "${shell:-true}"
if [ "$(id -u)" != 0 ]; then
  export DPKG_FORCE=security-mac,downgrade,not-root PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin"
elif [ "${user:-root}" != root ]; then
  # shellcheck disable=SC2016
  exec su -s /bin/sh -c 'exec "$0" "$@"' -- "$user" "$@"
fi
exec "$@"
