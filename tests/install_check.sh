#!/usr/bin/env bash
# Installs the committed tree from a wheel and from a git URL, and runs each outside the checkout.
# The wheel is built from the sdist, and must pass auditwheel. It runs with no compiler on its PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet . "$work/clone"
cd "$work"
make --silent -C clone dist BIN="$(dirname "$python")" -o .venv/installed-dev >build.log 2>&1 ||
    { cat build.log; exit 1; }

wheel=$(echo clone/dist/meshd-*-cp311-abi3-*manylinux*.whl)
"$python" -m venv bare
PATH=$work/bare/bin pip install --quiet --only-binary :all: "$wheel"
PATH=$work/bare/bin meshd run train -n 2 --steps 384 --chaos 1 | grep "b91e8262 3f22aed1"
PATH=$work/bare/bin meshd exec -n 3 clone/tests/conformance/programs/master.py 20 | grep "^1229 primes"
(PATH=$work/bare/bin XDG_CACHE_HOME=$work meshd run train-c 2>&1 || true) | grep "compiler"

for source in "$wheel" "git+file://$work/clone"; do
    rm -rf venv
    "$python" -m venv venv
    venv/bin/pip install --quiet "$source"
    venv/bin/meshd run train -n 2 --steps 384 | grep "b91e8262 3f22aed1 b91df764 3dedeaae"
    XDG_CACHE_HOME=$work venv/bin/meshd run train-c -n 2 --steps 384 | grep "b91e8262 3f22aed1"
    venv/bin/meshd run spike --out spiked | grep "done at step 300"
    venv/bin/meshd exec -n 3 clone/tests/conformance/programs/master.py 20 | grep "^1229 primes"
    (venv/bin/meshd run ppo 2>&1 || true) | grep "pip install '.\[ppo\]'"
    names=$(cat venv/lib/*/site-packages/meshd-*.dist-info/top_level.txt)
    [ "$names" = meshd ] || { echo "the install adds these names: $names" >&2; exit 1; }
done
