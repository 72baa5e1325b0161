# shellcheck shell=bash
# Has a release store one of everything. `promises.py record` runs it in an empty project.
git config --global user.name Test
git config --global user.email test@example.test
git init -q -b main --template=
mkdir old
for name in edited gone old/file applied; do echo "$name" > "$name"; done
echo KEY=made-up > .env
echo .env > .gitignore
cat > gabion.toml << 'END'
allow = ["api.example.test", "GET docs.example.test/a/**"]
deny = ["*.blocked.test"]
hide = ["*.sqlite"]
env = ["FROM_FILE=yes"]
timeout = "10m"
END
git add -A
git commit -qm start
gabion trust

gabion run --name logged -- sh -c 'echo said; getent hosts a.blocked.test || true'
gabion run --name undone -- sh -c 'echo two >> applied'
gabion apply undone
gabion run --name work -- sh -c 'echo two >> edited; rm gone; mv old new; ln -s edited link; echo c > committed
  git add committed; git commit -qm inside'

gabion create --name lasting
gabion exec lasting -- sh -c 'echo saved > ~/kept; rm old/file'
gabion snapshot lasting saved
gabion exec lasting -- sh -c 'echo later > ~/kept'
gabion allow lasting added.example.test
gabion stop lasting

mkdir -p ~/tree/etc
echo layer > ~/tree/etc/mark
tar -C ~/tree -cf ~/tree.tar .
gabion image import ~/tree.tar -t localhost:1/small

gabion keys create ci --max-sandboxes 5 > ~/token
# The template `base` would otherwise hold a copy of this machine's /etc.
gabion serve --image localhost:1/small &> /dev/null &
gabion env > /dev/null
call() { curl -sSf -H "X-API-Key: $(< ~/token)" "http://127.0.0.1:7420$1" "${@:2}"; }
id=$(call /v2/sandboxes -d '{"templateID": "base", "metadata": {"made": "then"}}' | grep -oP '"sandboxID":"\K\w+')
echo "$id" > ~/served
gabion cp ~/tree/etc/mark "$id:/home/user/file"
call "/sandboxes/$id/snapshots" -d '{"name": "shot"}'
call "/sandboxes/$id/pause" -X POST
call /volumes -d '{"name": "disk"}'
call /secrets -d '{"name": "word", "value": "made-up"}'
gabion stop "$id"
kill %1
wait
