# shellcheck shell=bash

#   read_subset PROGRAM LIST
#
# Sets the array `subset` to the arguments with which a test program runs just the tests of a list. Each line of the
# list is a whole module, as `limits::`, or a test's exact name. A line that starts with `skip ` takes those tests out,
# and a list that has only such lines starts from every test. It fails if a line matches no test.
read_subset() {
  local program=$1 list=$2 all lines line entry name found has_choices=false status=0
  local -A chosen=() skipped=()
  all=$("$program" --list) || return
  mapfile -t all < <(sed -n 's/: test$//p' <<< "$all")
  mapfile -t lines < "$list" || return
  for line in "${lines[@]}"; do
    if [[ -z $line || $line == '#'* ]]; then continue; fi
    entry=${line#skip } found=false
    if [[ $entry == "$line" ]]; then has_choices=true; fi
    for name in "${all[@]}"; do
      if [[ $name == "$entry" || ($entry == *:: && $name == "$entry"*) ]]; then
        found=true
        if [[ $entry == "$line" ]]; then chosen[$name]=1; else skipped[$name]=1; fi
      fi
    done
    if [[ $found == false ]]; then
      echo "$list: no test matches $entry" >&2
      status=1
    fi
  done
  subset=(--exact)
  for name in "${all[@]}"; do
    if [[ -z ${skipped[$name]:-} && ($has_choices == false || -n ${chosen[$name]:-}) ]]; then subset+=("$name"); fi
  done
  # Given no name, the program would run every test.
  if ((${#subset[@]} == 1)); then
    echo "$list: no test is left to run" >&2
    status=1
  fi
  return "$status"
}
