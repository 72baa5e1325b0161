# Checks out one commit of a repository for an ADD. It runs in a sandbox, in an empty directory.
# shellcheck shell=sh
set -eu
remote=$1 reference=$2 checksum=$3 keeps_git_directory=$4 has_submodules=$5
umask 022

git -c init.defaultBranch=main init --quiet --template=
git remote add origin "$remote"
if git fetch --quiet --no-tags --depth=1 origin "${reference:-HEAD}"; then
    object=$(git rev-parse --verify FETCH_HEAD)
else
    # A server may lack shallow fetches, and none finds a commit by the start of its id.
    git ls-remote origin HEAD > /dev/null 2>&1
    echo "fetching the whole history instead" >&2
    git fetch --quiet --tags origin
    git fetch --quiet origin "${reference:-HEAD}" 2> /dev/null && reference=FETCH_HEAD
    object=$(git rev-parse --verify "$reference")
fi
commit=$(git rev-parse --verify "$object^{commit}")

# The id of an annotated tag is a checksum too.
if [ -n "$checksum" ] && [ "${commit#"$checksum"}" = "$commit" ] && [ "${object#"$checksum"}" = "$object" ]; then
    echo "the commit is $commit" >&2
    exit 65
fi

git checkout --quiet --detach "$commit"
if [ "$has_submodules" = true ] && [ -e .gitmodules ]; then
    git submodule --quiet update --init --recursive --depth=1 || git submodule --quiet update --init --recursive
fi

if [ "$keeps_git_directory" = false ]; then
    find . -name .git -prune -exec rm -rf {} +
    exit
fi
# Builds often take their version from `git describe`.
tag=refs/tags/${reference#refs/tags/}
if [ -n "$reference" ] && git ls-remote --exit-code origin "$tag" > /dev/null; then
    git update-ref "$tag" "$object"
fi
# The logs and the index hold times, which would keep the step from being cached.
# shellcheck disable=SC2016
forget_times='directory=$(git rev-parse --git-dir); rm -rf "$directory/logs" "$directory/index" "$directory/FETCH_HEAD"
    git read-tree HEAD'
if [ -e .gitmodules ]; then
    git submodule --quiet foreach --recursive "$forget_times"
fi
eval "$forget_times"
