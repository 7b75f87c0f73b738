#!/usr/bin/env bash
# Lints the drivers. The linters are installed under DIRECTORY, beside the drivers themselves.
set -euo pipefail

sources=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: lint.sh DIRECTORY}"
cd "$1"

ruff=ruff==0.17.5
[ -d "$ruff" ] || python3 -m pip install --quiet --target "$ruff" "$ruff"
"$ruff/bin/ruff" check --no-cache "$sources"
"$ruff/bin/ruff" format --no-cache --check "$sources"

for name in franz-go kafka-go rocketmq-go; do
    unformatted=$(gofmt -d "$sources/$name")
    [ -z "$unformatted" ] || { echo "$unformatted" && exit 1; }
    go -C "$sources/$name" vet -buildvcs=false .
done

# These compile with -Xlint:all -Werror.
"$sources/install.sh" java java
"$sources/install.sh" kafka-streams kafka-streams
"$sources/install.sh" kafka-configs kafka-configs
"$sources/install.sh" kafka-quotas kafka-quotas
"$sources/install.sh" kafka-tools kafka-tools
"$sources/install.sh" rocketmq-java5 rocketmq-java5
"$sources/install.sh" rocketmq-java4 rocketmq-java4
"$sources/install.sh" rocketmq-grpc-java rocketmq-grpc-java

mkdir -p eslint
cp "$sources"/kafkajs/* eslint
cp "$sources/rocketmq-grpc-node/driver.mjs" eslint/rocketmq-grpc-node.mjs
cd eslint
npm ci --silent --ignore-scripts --no-audit
node_modules/.bin/eslint --max-warnings 0 .
