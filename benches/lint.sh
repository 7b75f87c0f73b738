#!/usr/bin/env bash
# Lints and type-checks the benchmarks. The tools are installed under DIRECTORY.
set -euo pipefail

sources=("$(dirname "$0")"/{suite,peers,neighbourhood})
tools=${1:?usage: lint.sh DIRECTORY}/ruff-0.17.5-mypy-1.18.2
[ -d "$tools" ] || python3 -m pip install --quiet --target "$tools" ruff==0.17.5 mypy==1.18.2
scripts=("$(dirname "$0")"/{targets,compare,against,neighbours})
"$tools/bin/ruff" check --no-cache "${sources[@]}" "${scripts[@]}"
"$tools/bin/ruff" format --no-cache --check "${sources[@]}" "${scripts[@]}"
PYTHONPATH=$tools python3 -m mypy --strict --scripts-are-modules --cache-dir /dev/null \
    "${sources[@]}" "${scripts[@]}"

peers=$(dirname "$0")/peers
for pair in rocketmq:QueueLoad rocketmq-client:RemotingLoad kafka:EndToEnd; do
    jars=$(dirname "$tools")/${pair%:*}
    [ -d "$jars" ] || mvn --quiet --batch-mode --file "$peers/java/${pair%:*}.xml" \
        dependency:copy-dependencies -DoutputDirectory="$(realpath -m "$jars")"
    javac -Xlint:all,-path,-processing,-classfile -Werror -cp "$jars/*" -d "$jars.classes" \
        "$peers/java/${pair#*:}.java"
done

unformatted=$(gofmt -d "$peers/go")
[ -z "$unformatted" ] || { echo "$unformatted" && exit 1; }
go -C "$peers/go" vet -buildvcs=false .
