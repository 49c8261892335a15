#!/usr/bin/env bash
# The stress test must pass under the sanitizers, and must fail once any release is weakened.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export TSAN_OPTIONS=halt_on_error=1

build() { # sanitizers, source folder
    "${CC:-cc}" -std=c11 -O1 -g -D_GNU_SOURCE -Wall -Wextra -Wconversion -Werror -pthread \
        -Wno-unknown-warning-option -Wno-tsan -fsanitize="$1" -fno-sanitize-recover=all -I"$2" \
        tests/native/stress.c \
        "$2"/{channel,fold,inbox,member,relay,relay_flow,ring,round,shared_fold,transfer,wait,wire}.c \
        -o "$work/stress"
}

# Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
stress() { setarch "$(uname -m)" -R "$work/stress" "$1"; }

for sanitizers in thread address,undefined; do
    build "$sanitizers" meshd/native
    for part in ring holds {direct,relay}-{rounds,messages}; do
        stress "$part"
        echo "$sanitizers: $part is clean"
    done
done

weaken() { # file, the word that is released, the part to run
    rm -rf "$work/native"
    cp -r meshd/native "$work/native"
    sed -i "/atomic_store_explicit(&$2/s/memory_order_release/memory_order_relaxed/" "$work/native/$1"
    build thread "$work/native"
    if stress "$3" 2>"$work/report" || ! grep -q "data race" "$work/report"; then
        echo "ThreadSanitizer missed a weakened release of $2 in $1" >&2
        exit 1
    fi
    echo "thread: caught a weakened release of $2 in $1"
}

weaken ring.c 'entry->sequence' ring
weaken ring.c 'entry->mark' ring
weaken round.c 'lane->counter' direct-rounds
weaken relay.c 'copy->counter' relay-rounds
weaken channel.c 'flow->sent' direct-messages
weaken channel.c 'flow->taken' direct-messages
weaken relay_flow.c 'copy->sent' relay-messages
weaken relay_flow.c 'copy->taken' relay-messages
