#!/usr/bin/env bash
# Installs Open MPI: conda-forge's into the folder $1 if possible, because it is the newer one.
set -euo pipefail

if [ -x "$1/bin/mpirun" ]; then
    exit 0
elif command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/$1" --channel conda-forge openmpi
elif ! command -v mpirun >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -y -qq openmpi-bin libopenmpi-dev
fi
