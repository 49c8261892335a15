#!/usr/bin/env bash
# Installs the committed tree into conda-forge's Python, and runs it through kills and a simulation.
# That Python is built for old systems, so its `os` has no pidfd_open or memfd_create.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "this check needs micromamba on PATH" >&2; exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet . "$work/clone"
cd "$work"
for version in 3.11 3.14; do  # the oldest and the newest that meshd claims
    micromamba create --quiet --yes --prefix "$work/$version" --override-channels \
        --channel conda-forge "python=$version" pip
    "$version/bin/python" -m pip install --quiet ./clone
    "$version/bin/meshd" run train -n 2 --steps 384 --chaos 1 --checkpoints "saved-$version" |
        grep "b91e8262 3f22aed1 b91df764 3dedeaae"
    "$version/bin/meshd" sim train -n 2 --seeds 5 | grep "no findings"
    master=("$version/bin/python" clone/tests/conformance/programs/master.py 600)
    "$version/bin/meshd" exec -n 3 --chaos 1 "${master[@]}" | grep "^25997 primes"
done
