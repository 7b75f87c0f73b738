#!/usr/bin/env bash
# Runs a cluster of three nodes on this machine until Ctrl-C.
#
#   examples/three-nodes.sh [DIRECTORY]
#
# Node N listens at 127.0.0.N on the default ports. Its configuration, log and data are under
# DIRECTORY (default: millrace-cluster), and a later run carries on from them.
#
#   MILLRACE   the binary (default: the one on PATH, or else target/release/millrace)
#   SUBNET     the first three numbers of the addresses (default: 127.0.0)
set -euo pipefail

millrace=${MILLRACE:-$(command -v millrace || echo "$(dirname "$0")/../target/release/millrace")}
if ! millrace=$(realpath -eq "$(command -v "$millrace")"); then
    echo "no millrace binary: run 'cargo build --release', or set MILLRACE" >&2
    exit 1
fi
subnet=${SUBNET:-127.0.0}
directory=${1:-millrace-cluster}
mkdir -p "$directory"
cd "$directory"
[ -s cluster.token ] || (umask 077 && head -c 32 /dev/urandom | base64 >cluster.token)

pids=()
stop() {
    trap '' INT TERM
    kill "${pids[@]}" 2>/dev/null || true
    wait
}
trap stop EXIT
trap 'exit 0' INT TERM

for node in 1 2 3; do
    [ -e "node$node.toml" ] || cat >"node$node.toml" <<TOML
[broker]
listen = "$subnet.$node:9000"
kafka_listen = "$subnet.$node:9092"
metadata_dir = "node$node/metadata"

[store]
data_dir = "node$node/log"

[observability]
health_listen = "$subnet.$node:9080"
metrics_listen = "$subnet.$node:9100"

[cluster]
node_id = $node
listen = "$subnet.$node:9001"
peers = ["1@$subnet.1:9001", "2@$subnet.2:9001", "3@$subnet.3:9001"]
token_file = "cluster.token"
TOML
    "$millrace" serve --config "node$node.toml" >"node$node.log" 2>&1 &
    pids[node]=$!
done

is_writable() {
    grep -qs '^millrace ready' "node$1.log" &&
        (exec 3<>"/dev/tcp/$subnet.$1/9080" &&
            printf 'GET /writable HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n' >&3 &&
            grep -q '^HTTP/1.1 200' <&3) 2>/dev/null
}

until is_writable 1 && is_writable 2 && is_writable 3; do
    for node in 1 2 3; do
        if ! kill -0 "${pids[node]}" 2>/dev/null; then
            echo "node $node did not start:" >&2
            tail -n 3 "node$node.log" >&2
            exit 1
        fi
    done
    sleep 0.1
done

for node in 1 2 3; do
    echo "node $node: Wire v2 $subnet.$node:9000, Kafka $subnet.$node:9092, process ${pids[node]}"
done
echo "the cluster is writable; its files are in $PWD; Ctrl-C stops it"
wait
