#!/usr/bin/env bash
# The stress test, cross-compiled for 64-bit Arm and run under qemu. That checks the code and its
# system calls, but not the orderings: qemu keeps those of the host. sanitize.sh checks them.
set -euo pipefail
cd "$(dirname "$0")/../.."
for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    command -v $tool >/dev/null ||
        { echo "no $tool: apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user" >&2; exit 1; }
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

aarch64-linux-gnu-gcc -std=c11 -O3 -ffp-contract=off -D_GNU_SOURCE -Wall -Wextra -Wconversion -Werror \
    -static -pthread -Imeshd/native tests/native/stress.c \
    meshd/native/{channel,fold,inbox,member,relay,relay_flow,ring,round,shared_fold,transfer,wait,wire}.c \
    -o "$work/stress"
for part in ring holds {direct,relay}-{rounds,messages}; do
    qemu-aarch64 "$work/stress" "$part"
    echo "aarch64: $part is clean"
done
